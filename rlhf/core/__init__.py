"""The policy-gradient core. Nothing here knows whether an action is a token."""
