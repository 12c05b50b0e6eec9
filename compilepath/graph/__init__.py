"""Turns the graphs that Dynamo captures into compiled programs."""
