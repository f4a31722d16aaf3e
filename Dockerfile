FROM python:3.12-slim

ENV PYTHONUNBUFFERED=1 HOME=/tmp USER=fedloom

# PyPI's torch for Linux is the CUDA build, over 5 GB. torchvision must be of the same build.
RUN pip install --no-cache-dir torch torchvision --index-url https://download.pytorch.org/whl/cpu

WORKDIR /src
COPY pyproject.toml README.md ./
COPY api api
COPY cli cli
COPY client client
COPY common common
COPY lab lab
COPY proto proto
COPY server server
COPY docker docker
RUN pip install --no-cache-dir ".[dp,tensorboard]"

# A new volume takes its folder's mode, and the user's id is not known until a container starts.
RUN useradd --uid 1000 fedloom && mkdir -m 777 /work /data /cache /invite /state
USER fedloom
WORKDIR /work
ENTRYPOINT ["python", "/src/docker/entrypoint.py"]
CMD ["fedloom", "--help"]
