name: CI
on:
  push: {branches: [main]}
  pull_request:
permissions: {contents: read}

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup default 1.95.0 && rustup component add clippy rustfmt
      - run: .ci/lint
      - run: cargo test --workspace
      - run: cargo build --release --bin turnout
      - run: sudo .ci/install
      - run: sudo env "PATH=$PATH" TURNOUT_BIN=target/release/turnout tests/interop/run

  cluster:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: helm/kind-action@v1
        with: {cluster_name: kind}
      - run: docker build -t localhost/turnout:test . && kind load docker-image localhost/turnout:test
      - run: sudo .ci/install
      - run: python3 -m venv venv && venv/bin/pip install -r tests/cluster/requirements.txt
      - run: TOOLBOX_IMAGE=busybox:1.37 NATS_IMAGE=nats:2.10 venv/bin/pytest tests/cluster
