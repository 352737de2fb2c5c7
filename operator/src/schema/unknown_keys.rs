//! A misspelt key must never vanish: without its `when`, a Route carries more and a Policy less.
//!
//! The API server prunes unknown keys unless the client asks for strict validation, and many do not.
//! So the CRDs keep them, an admission policy refuses them by name whatever the client, and one that
//! gets past it makes the resource invalid.

use serde_json::{Value, json};
use turnout_model::{GROUP, VERSION};

use super::Definition;

/// Where a pod runs decides nothing about traffic, and this type is deep. It is pruned as in any pod.
const PRUNED: &str = "affinity";

pub fn keep(schema: &mut Value) {
    if let Some(Value::Object(fields)) = schema.get_mut("properties") {
        fields.iter_mut().filter(|(name, _)| *name != PRUNED).for_each(|(_, field)| keep(field));
        schema["x-kubernetes-preserve-unknown-fields"] = json!(true);
    }
    for key in ["items", "additionalProperties"] {
        schema.get_mut(key).into_iter().for_each(keep);
    }
}

/// A ValidatingAdmissionPolicy and its binding.
pub fn admission(definition: &Definition) -> [Value; 2] {
    let metadata = definition.metadata();
    let policy = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingAdmissionPolicy",
        "metadata": metadata,
        "spec": {
            "matchConstraints": {"resourceRules": [{
                "apiGroups": [GROUP],
                "apiVersions": [VERSION],
                "operations": ["CREATE", "UPDATE"],
                "resources": [definition.kind.resource().plural],
            }]},
            "variables": [
                {"name": "spec", "expression": "dyn(object.spec)"},
                {"name": "unknown", "expression": unknown_in(&definition.spec, "variables.spec", "spec", 0)},
            ],
            "validations": [{
                // Leaving the spec as it is stays allowed, or a deletion could hang on a finalizer.
                "expression": "variables.unknown == '' || (oldObject != null && object.spec == oldObject.spec)",
                "messageExpression": "'unknown key:' + variables.unknown",
            }],
        },
    });
    let binding = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingAdmissionPolicyBinding",
        "metadata": metadata,
        "spec": {"policyName": metadata["name"], "validationActions": ["Deny"]},
    });
    [policy, binding]
}

/// CEL for the places of the unknown keys in `value`, as one string. None if there can be none.
fn unknown_in(schema: &Value, value: &str, place: &str, depth: usize) -> Option<String> {
    let each = format!("x{depth}");
    let over = |inner: &Value, item: &str| {
        let inner = unknown_in(inner, item, &format!("{place}[]"), depth + 1)?;
        Some(format!("{value}.map({each}, {inner}).join('')"))
    };
    if let Some(items) = schema.get("items") {
        return over(items, &each);
    }
    if let Some(entries) = schema.get("additionalProperties") {
        return over(entries, &format!("{value}[{each}]"));
    }
    let fields = schema["properties"].as_object()?;
    let known = fields.keys().map(|name| format!("'{name}'")).collect::<Vec<_>>().join(", ");
    let here = format!("{value}.map(key, !(key in [{known}]), ' {place}.' + key).join('')");
    let nested = fields.iter().filter(|(name, _)| *name != PRUNED).filter_map(|(name, field)| {
        let inner = unknown_in(field, &format!("{value}['{name}']"), &format!("{place}.{name}"), depth)?;
        Some(format!("('{name}' in {value} ? {inner} : '')"))
    });
    Some(std::iter::once(here).chain(nested).collect::<Vec<_>>().join(" + "))
}
