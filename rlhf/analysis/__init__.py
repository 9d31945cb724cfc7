"""From what runs have logged to statistics, alarms and reports. Nothing here loads a model."""
