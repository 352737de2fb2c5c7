# List the recipes
default:
    @just --list

# Run a switch on the example Route
serve:
    cargo run --bin turnout -- serve -f examples/orders.yaml

# The tests that need only Rust and a C compiler
test:
    cargo test --workspace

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

# Compare with other brokers
bench *args:
    bench/run {{args}}

ci:
    .ci/run
