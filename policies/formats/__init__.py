"""Text, records and tables: what every package reads from files and prints to terminals."""
