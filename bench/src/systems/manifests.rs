//! Manifests for the switch. JSON is YAML too.

use serde_json::{Value, json};
use turnout_workload::turnout::{DESTINATION, SOURCE};

pub fn resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "turnout.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn route(name: &str, source: &str, destination: &str) -> Value {
    resource("Route", name, json!({"sources": [source], "destinations": [destination]}))
}

/// Between the workload's usual addresses.
pub fn main_route() -> Value {
    route("bench", SOURCE, DESTINATION)
}

pub fn transport(transport: Value) -> Value {
    resource("Switch", "default", json!({"transports": [transport]}))
}

pub fn other_source(index: u32) -> String {
    format!("app:bench/site-{index}/till")
}

/// Routes with a source each. Some have a wildcard, and some a `when`.
pub fn other_routes(count: u32) -> Vec<Value> {
    let other = |index| {
        let source = if index % 3 == 0 { format!("app:bench/site-{index}/*") } else { other_source(index) };
        let mut route = route(&format!("other-{index}"), &source, &format!("app:bench/office-{index}"));
        if index % 2 == 0 {
            route["spec"]["when"] = format!("kind != \"test-{index}\" && size < {}", 1000 + index).into();
        }
        route
    };
    (0..count).map(other).collect()
}

/// The resources as one file, with a SwitchSecret for every address that the benchmark uses.
pub fn file(resources: &[Value], key: &str) -> String {
    let spec =
        json!({"endpoints": [SOURCE, DESTINATION, "app:bench/*"], "existingSecret": {"name": "bench"}});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "bench"}, "stringData": {"keys": key}});
    let credentials = [resource("SwitchSecret", "bench", spec), secret];
    resources.iter().chain(&credentials).map(|resource| format!("---\n{resource}\n")).collect()
}
