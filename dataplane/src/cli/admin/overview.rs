//! `turnout status` and `turnout routes`.

use std::time::Duration;

use anyhow::Result;
use indicatif::HumanBytes;

use super::{Common, queue::by_state};
use crate::{
    admin::overview::{Route, Routes, Status},
    cli::output::{self, age, joined, number},
};

pub async fn status(common: &Common) -> Result<()> {
    common.report(&common.connect().await?.get(&["status"], &()).await?, describe_status)
}

fn describe_status(status: &Status) -> String {
    let queue = by_state(&status.queue);
    let plugins =
        status.plugins.iter().map(|(name, up)| format!("{name} {}", if *up { "up" } else { "down" }));
    let (size, free) = (HumanBytes(status.store.size_bytes), HumanBytes(status.store.free_bytes));
    let access = if status.development {
        "development mode: no credentials, loopback only"
    } else {
        "by SwitchSecret"
    };
    let fields = [
        ("Switch", format!("{} (turnout {}, up {})", status.node, status.version, age(status.started_at))),
        ("State", status.unready.as_ref().map_or("ready".to_owned(), |why| format!("not ready: {why}"))),
        ("Access", access.to_owned()),
        ("Routes", number(status.routes as u64)),
        ("Receivers", number(status.receivers as u64)),
        ("EDRI routers", output::or_empty((status.edri_routers > 0).then(|| number(status.edri_routers)))),
        ("Plugins", joined(plugins)),
        ("Queue", if queue.is_empty() { "empty".to_owned() } else { queue }),
        ("Store", format!("{size} used, {free} free")),
    ];
    let problems = status.problems.iter().map(|problem| ("Invalid", problem.clone()));
    let warnings = status.warnings.iter().map(|warning| ("Warning", warning.clone()));
    output::fields(fields.into_iter().chain(problems).chain(warnings))
}

pub async fn routes(common: &Common) -> Result<()> {
    common.report(&common.connect().await?.get(&["routes"], &()).await?, |Routes { routes }| {
        if routes.is_empty() {
            return "There are no Routes, so only EDRI routers of one SwitchSecret reach each other."
                .to_owned();
        }
        output::table(
            ["ROUTE", "SOURCES", "DESTINATIONS", "OPEN", "DELIVERED", "RULES"],
            routes.iter().flat_map(rows),
        )
    })
}

/// An address to a line, so that a wide Route does not widen the table.
fn rows(route: &Route) -> impl Iterator<Item = [String; 6]> {
    let rules = rules(route);
    (0..route.sources.len().max(route.destinations.len()).max(rules.len())).map(move |line| {
        let first = |text: String| if line == 0 { text } else { String::new() };
        [
            first(route.name.clone()),
            output::or_empty(route.sources.get(line)),
            output::or_empty(route.destinations.get(line)),
            first(number(route.open)),
            first(number(route.delivered)),
            output::or_empty(rules.get(line)),
        ]
    })
}

fn rules(route: &Route) -> Vec<String> {
    let max_chars =
        Some(route.render.max_chars).filter(|max| *max > 0).map(|max| format!(", maxChars {max}"));
    let queueing = [
        Some(format!("ttl {}", humantime::format_duration(Duration::from_millis(route.ttl_ms)))),
        route.priority.map(|priority| format!("priority {priority}")),
        route.ordered.then(|| "ordered".to_owned()),
        route.queue_max.map(|max| format!("queueMax {max}")),
    ];
    let rules = [
        route.held.as_ref().map(|why| format!("HELD: {why}")),
        route.when.as_ref().map(|when| format!("when {}", when.trim())),
        Some(joined(queueing.into_iter().flatten())),
        route.renders.then(|| format!("render: tag {}{}", route.render.tag, output::or_empty(max_chars))),
        (!route.policies.is_empty()).then(|| format!("Policies: {}", joined(&route.policies))),
    ];
    rules.into_iter().flatten().collect()
}
