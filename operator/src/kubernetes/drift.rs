//! Whether a live object still is what the operator applied, so that nothing is written when it is.

use serde_json::Value;

/// Kubernetes replaces these whole, and a key added to one changes what it selects.
const EXACT: [&str; 4] = ["selector", "podSelector", "ingress", "egress"];

/// True if `live` holds everything in `wanted`. Defaults and other managers' fields may come on top.
pub fn covers(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (_, Value::Object(fields)) => fields.iter().all(|(key, wanted)| match live.get(key) {
            Some(live) if EXACT.contains(&key.as_str()) => live == wanted,
            _ => covers(&live[key], wanted),
        }),
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len() && live.iter().zip(wanted).all(|(live, wanted)| covers(live, wanted))
        }
        // The API server leaves out empty lists and zero values.
        (Value::Null, Value::Array(wanted)) => wanted.is_empty(),
        (Value::Null, Value::Bool(wanted)) => !wanted,
        _ => live == wanted,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn defaults_and_omitted_empty_values_are_not_drift() {
        let wanted = json!({"ports": [{"port": 1}], "ingress": [], "publishNotReadyAddresses": false});
        assert!(covers(
            &json!({"ports": [{"port": 1, "protocol": "TCP"}], "clusterIP": "10.0.0.1"}),
            &wanted
        ));
    }

    #[test]
    fn changed_removed_and_appended_values_are_drift() {
        let wanted = json!({"ports": [{"port": 1}]});
        for live in [json!({"ports": [{"port": 2}]}), json!({}), json!({"ports": [{"port": 1}, {"port": 2}]})]
        {
            assert!(!covers(&live, &wanted), "{live}");
        }
    }

    #[test]
    fn a_key_added_to_a_selector_or_a_rule_is_drift() {
        assert!(!covers(&json!({"selector": {"a": "1", "b": "2"}}), &json!({"selector": {"a": "1"}})));
        let rule = |peer| json!({"ingress": [{"from": [peer]}]});
        let widened = rule(json!({"podSelector": {"matchLabels": {"a": "1"}}, "namespaceSelector": {}}));
        assert!(!covers(&widened, &rule(json!({"podSelector": {"matchLabels": {"a": "1"}}}))));
    }
}
