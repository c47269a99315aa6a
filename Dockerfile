# An image with Stagewire, torch and the examples. Build your own on top of it:
#   FROM this-image
#   COPY train.py .
ARG PYTHON=3.14

FROM python:${PYTHON} AS build
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md ./
COPY csrc csrc
COPY src src
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM python:${PYTHON}-slim
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/stagewire-*.whl)[etcd,examples,kubernetes]"
RUN useradd --uid 1000 --create-home trainer
USER 1000
WORKDIR /home/trainer
COPY examples examples
ENTRYPOINT ["stagewire"]
CMD ["doctor"]
