"""Trackway's loader beside Grain's and LeRobot's, each in an environment of its own."""
