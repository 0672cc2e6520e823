"""The picture of a workflow or a durable job, put together from what the store keeps."""
