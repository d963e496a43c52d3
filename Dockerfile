# Jobyard with every extra. Add your tasks in an image built from this one, or mount them at /app.
FROM python:3.13-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/jobyard && /opt/jobyard/bin/pip install --no-cache-dir "/source[all]"

FROM python:3.13-slim
COPY --from=build /opt/jobyard /opt/jobyard
RUN useradd --uid 10001 --create-home jobyard && install -d -o jobyard -g jobyard /app
ENV PATH=/opt/jobyard/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /app
ENTRYPOINT ["jobyard"]
CMD ["--help"]
