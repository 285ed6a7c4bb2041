"""The text and JSON that both the commands and the web pages show."""
