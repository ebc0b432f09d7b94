"""Gives each request to a replica, and moves it if that one dies."""
