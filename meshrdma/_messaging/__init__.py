"""Notifications, immediates and messages."""
