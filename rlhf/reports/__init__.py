"""Results for people to read: HTML pages, their charts, and tables for the terminal."""
