"""A photo service: FastAPI in front, and aqworker behind it. See README.md."""
