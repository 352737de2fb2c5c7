# List the recipes
default:
    @just --list

# Run a switch on the example Route
serve:
    cargo run --bin turnout -- serve -f examples/orders.yaml

# The tests that need only Rust and a C compiler
test:
    cargo test --workspace

# Formatting and lints
lint:
    .ci/lint

# Write the CRDs and their reference from the Rust types
generate:
    cargo run --bin turnout-operator -- generate

# Test against other projects' clients and servers
interop *args:
    cargo build --bin turnout
    tests/interop/run {{args}}

# Test on a throwaway Kubernetes node; needs root
cluster *args:
    tests/cluster/run {{args}}

# Install it in each way that a user can; needs root
installs *args:
    tests/install/run {{args}}

# Compare with other brokers
bench *args:
    bench/run {{args}}

# Everything that a change must pass; needs root
ci:
    .ci/run
