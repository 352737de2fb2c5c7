//! What a pod's status says of the switch in it, and of its plugins.

use std::net::SocketAddr;

use serde_json::Value;
use turnout_model::push;

use crate::{
    plan::names::{self, SWITCH_CONTAINER},
    status::Fault,
};

/// `updateRevision` is that of the last generation which the StatefulSet's controller has seen.
pub fn is_up_to_date(pod: &Value, stateful_set: &Value) -> bool {
    let status = &stateful_set["status"];
    status["observedGeneration"] == stateful_set["metadata"]["generation"]
        && status["updateRevision"] == pod["metadata"]["labels"]["controller-revision-hash"]
}

fn container_statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    ["initContainerStatuses", "containerStatuses"]
        .into_iter()
        .flat_map(|list| pod["status"][list].as_array())
        .flatten()
}

/// The switch's own container decides, not the pod's phase or readiness: those follow the plugins too.
fn switch_status(pod: &Value) -> &Value {
    container_statuses(pod).find(|status| status["name"] == SWITCH_CONTAINER).unwrap_or(&Value::Null)
}

/// Whether the Service sends clients to it.
pub fn is_serving(pod: &Value) -> bool {
    let holds = |type_: &str| conditions(pod).any(|each| each["type"] == type_ && each["status"] == "True");
    // When a node is lost, only the pod's Ready condition shows it.
    let withdrawn = holds("ContainersReady") && !holds("Ready");
    switch_status(pod)["ready"] == true && !withdrawn && pod["metadata"]["deletionTimestamp"].is_null()
}

fn conditions(pod: &Value) -> impl Iterator<Item = &Value> {
    pod["status"]["conditions"].as_array().into_iter().flatten()
}

pub fn running_at(pod: &Value) -> Option<SocketAddr> {
    switch_status(pod)["state"].get("running")?;
    Some(SocketAddr::new(pod["status"]["podIP"].as_str()?.parse().ok()?, push::PORT))
}

/// What keeps the switch from running, and what keeps its plugins.
pub fn troubles(pod: &Value) -> (Vec<Fault>, Vec<Fault>) {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let name = text(&pod["metadata"]["name"]);
    let unschedulable = conditions(pod).filter(|condition| condition["reason"] == "Unschedulable");
    let mut own: Vec<_> = unschedulable
        .map(|condition| {
            Fault::new(
                "Unschedulable",
                format!("the pod {name} has no node: {}", text(&condition["message"])),
            )
        })
        .collect();
    let mut plugins = Vec::new();
    for status in container_statuses(pod) {
        let (container, image) = (text(&status["name"]), text(&status["image"]));
        // The kubelet alternates between two reasons for each of these, which must not rewrite the status.
        let cause = match status["state"]["waiting"]["reason"].as_str() {
            None | Some("ContainerCreating" | "PodInitializing") => continue,
            Some(reason) if reason.contains("Image") => format!("cannot get the image {image}"),
            Some(_) => "does not start: see its log and the pod's Events".to_owned(),
        };
        let message = format!("the container {container} of the pod {name} {cause}");
        if container.starts_with(names::PLUGIN_CONTAINER_PREFIX) {
            plugins.push(Fault::new("PluginDown", message));
        } else {
            own.push(Fault::new("PodFailing", message));
        }
    }
    (own, plugins)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_up_to_date_only_on_the_revision_of_the_latest_generation() {
        let pod = |revision| json!({"metadata": {"labels": {"controller-revision-hash": revision}}});
        let set = |observed, revision| json!({"metadata": {"generation": 2}, "status": {"observedGeneration": observed, "updateRevision": revision}});
        assert!(!is_up_to_date(&pod("old"), &set(1, "old")));
        assert!(!is_up_to_date(&pod("old"), &set(2, "new")));
        assert!(is_up_to_date(&pod("new"), &set(2, "new")));
    }
}
