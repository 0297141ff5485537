"""The stored history of each guest's states, and the reports that are built from it."""
