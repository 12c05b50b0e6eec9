"""What happens once: from Dynamo's graph to a compiled step."""
