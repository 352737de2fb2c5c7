//! Flows between Turnout's own clients.

use anyhow::Result;
use serde_json::json;
use turnout_client::wire::Message;
use turnout_workload::{
    Group, Work,
    turnout::{DESTINATION, SOURCE},
};

use super::{
    Shape, id_of,
    manifests::{main_route, other_routes, resource},
    switch::{Security, Switch, token},
};
use crate::{
    drivers::http::{self, Form},
    sample::{Sample, flow},
    site::Site,
};

pub async fn link(site: &Site, work: Work, shape: Shape, security: Security) -> Result<Sample> {
    let source = |group| format!("app:bench/in-{group}");
    let destinations =
        |group| Vec::from_iter((0..shape.fan_out).map(|copy| format!("app:bench/out-{group}-{copy}")));
    let routes = (0..shape.groups).map(|group| {
        let spec = json!({"sources": [source(group)], "destinations": destinations(group)});
        resource("Route", &format!("bench-{group}"), spec)
    });
    let switch = Switch::start(site, &routes.collect::<Vec<_>>(), security).await?;
    let mut groups = Vec::new();
    for group in 0..shape.groups {
        let mut consumers = Vec::new();
        for destination in destinations(group) {
            consumers.push(switch.receiver(&destination, work).await?);
        }
        groups.push(Group { publishers: vec![switch.sender(&source(group)).await?], consumers });
    }
    flow(&switch.server, None, work, groups).await
}

/// With an id on every message, a `when`, a Policy and 1,000 Routes.
pub async fn routed(site: &Site, work: Work) -> Result<Sample> {
    let mut route = main_route();
    route["spec"]["when"] = r#"kind == "order" && size < 65536"#.into();
    let rules = json!({"match": {"destinationProtocol": ["app"]}, "rules": {"maxPayload": 4096, "dropKinds": ["location"]}});
    let resources = [vec![route, resource("Policy", "bench", rules)], other_routes(site.count(999))].concat();
    let switch = Switch::start(site, &resources, Security::Plain).await?;
    let mut sender = switch.sender(SOURCE).await?;
    sender.envelope = |body| Message { key: id_of(&body).into(), kind: "order".into(), ..Message::new(body) };
    flow(&switch.server, None, work, vec![Group::pair(sender, switch.receiver(DESTINATION, work).await?)])
        .await
}

/// A message a request. They are received over the link protocol.
pub async fn http_single(site: &Site, work: Work, connections: u32) -> Result<Sample> {
    let switch = Switch::start(site, &[main_route()], Security::Plain).await?;
    let publishers = http::senders(switch.http, &token(site).await?, Form::Single, connections).await?;
    let consumers = vec![switch.receiver(DESTINATION, Work { window: 2000, ..work }).await?];
    flow(&switch.server, None, work, vec![Group { publishers, consumers }]).await
}

/// HTTP at both ends, with a connection for each batch that the window holds.
pub async fn http_batch(site: &Site, work: Work) -> Result<Sample> {
    let (switch, token) = (Switch::start(site, &[main_route()], Security::Plain).await?, token(site).await?);
    let publishers = http::senders(switch.http, &token, Form::Batch, work.window / work.batch()).await?;
    let consumers = vec![http::Receiver::connect(switch.http, &token, work).await?];
    flow(&switch.server, None, work, vec![Group { publishers, consumers }]).await
}
