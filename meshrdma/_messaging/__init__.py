"""Notifications, immediates and `send` messages, which all travel as active messages."""
