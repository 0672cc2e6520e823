# The photo service of examples/photos. One image serves as the API and as the worker.

FROM python:3.13-slim AS build
COPY pyproject.toml README.md LICENSE /project/
COPY src /project/src
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir '/project[examples,monitor,postgres]'

FROM python:3.13-slim
RUN useradd --uid 10001 app && install --directory --owner app /data
COPY --from=build /venv /venv
COPY examples/photos /app/photos
WORKDIR /app
ENV PATH=/venv/bin:$PATH PYTHONUNBUFFERED=1 PHOTOS_FOLDER=/data
USER 10001

# With no shell in between, TERM reaches the worker and it shuts down warmly. As PID 1 it also reaps
# orphans, so the image needs no init program.
CMD ["aqworker", "-A", "photos.tasks", "run", "--beat", "--http-port", "9100", "--http-host", "0.0.0.0"]
