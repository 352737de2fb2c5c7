//! Two switches joined by a link: `near` dials `far`.

use std::{fs, time::Duration};

use turnout_client::{Client, Flow, Options};
use turnout_wire::{Attachment, Credit, Delivery, Message, Outcome, Priority};

use crate::{
    link::{PATIENCE, connect, next, options},
    support::{Server, eventually, key_of, manifest, switch_secret},
};

pub fn route(name: &str, source: &str, destination: &str, more: &str) -> String {
    manifest("Route", name, &format!("sources: ['{source}'], destinations: ['{destination}'], {more}"))
}

struct Pair {
    near: Server,
    far: Server,
    /// May act as any address of the near switch, and as `app:local` of the far one.
    here: Client,
    there: Client,
}

fn far_manifests(routes: &str) -> String {
    switch_secret("east") + &switch_secret("local") + routes
}

async fn pair(link: &str, near_routes: &str, far_routes: &str) -> Pair {
    let mut far = Server::new(&far_manifests(far_routes));
    let authority = far.use_tls();
    far.run().await;
    let (port, key) = (far.address("link").port(), key_of("east"));
    let transport = format!(
        "transports: [{{name: west, link: {{address: 'localhost:{port}', secretName: key, {link}}}}}]"
    );
    let secret = format!(
        "---\napiVersion: v1\nkind: Secret\nmetadata: {{name: key}}\nstringData: {{keys: {key}, ca.crt: {authority:?}}}\n"
    );
    let near = Server::start(&(manifest("Switch", "default", &transport) + &secret + near_routes)).await;
    let there = connect(Options { key: Some(key_of("local").into()), ..options(&far) }).await;
    Pair { here: connect(options(&near)).await, there, near, far }
}

pub async fn send(client: &Client, source: &str, messages: Vec<Message>) -> Vec<Outcome> {
    let outcomes = client.publish_all(&source.parse().unwrap(), messages).await.unwrap().await.unwrap();
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Outcome::Accepted { .. })), "{outcomes:?}");
    outcomes
}

pub fn numbered(count: usize) -> Vec<Message> {
    (0..count).map(|number| Message::new(number.to_string())).collect()
}

/// Acknowledges exactly this many.
pub async fn take(client: &Client, destination: &str, count: usize) -> Vec<Delivery> {
    let mut subscription =
        client.subscribe(destination.parse().unwrap(), PATIENCE, Flow::Manual).await.unwrap();
    subscription.grant(Credit { messages: count as u32, bytes: 1 << 30 });
    let mut taken = Vec::new();
    while taken.len() < count {
        let batch = next(&mut subscription).await;
        taken.extend(batch.deliveries.clone());
        batch.ack();
    }
    taken
}

pub async fn await_metric(server: &Server, series: &str, value: f64) {
    eventually(series, async || server.metric(series).await.filter(|found| *found == value)).await;
}

pub async fn dead_letters(server: &Server, count: f64) -> String {
    await_metric(server, r#"queue_depth{state="dead_letter"}"#, count).await;
    String::from_utf8(server.command().args(["dlq", "list", "--json"]).output().await.unwrap().stdout)
        .unwrap()
}

fn both_ways() -> [String; 2] {
    [
        route("out", "app:shop", "west:east", "") + &route("in", "west:east", "app:shop", ""),
        route("in", "app:east", "app:local", "") + &route("out", "app:local", "app:east", ""),
    ]
}

#[tokio::test]
async fn a_message_crosses_whole_in_each_direction_but_not_as_an_emergency() {
    let [near_routes, far_routes] = both_ways();
    let Pair { here, there, near: _near, far: _far } = pair("", &near_routes, &far_routes).await;
    let sent = Message {
        key: "17".into(),
        kind: "order".into(),
        sender: "till".into(),
        priority: Priority::Emergency,
        ttl: Some(Duration::from_hours(1)),
        headers: vec![("customer".into(), "42".into())],
        attachments: vec![Attachment {
            filename: "a.pdf".into(),
            mime: "application/pdf".into(),
            data: "%PDF".into(),
        }],
        ..Message::new("body")
    };
    for (from, source, to, destination) in
        [(&here, "app:shop", &there, "app:local"), (&there, "app:local", &here, "app:shop")]
    {
        let [Outcome::Accepted { id, .. }] = send(from, source, vec![sent.clone()]).await[..] else {
            unreachable!()
        };
        let got = take(to, destination, 1).await.remove(0).message;
        assert!(got.ttl <= sent.ttl && got.ttl > Some(Duration::from_mins(50)));
        assert_eq!(
            got,
            Message { id: Some(id), hops: 2, priority: Priority::High, ttl: got.ttl, ..sent.clone() }
        );
    }
}

#[tokio::test]
async fn the_dialling_side_has_its_own_hop_ceiling_and_may_allow_emergencies() {
    let [near_routes, far_routes] = both_ways();
    let Pair { here, there, near: _near, far } =
        pair("maxHops: 2, allowEmergency: true", &near_routes, &far_routes).await;
    let travelled = |hops| Message { hops, priority: Priority::Emergency, ..Message::default() };
    send(&there, "app:local", vec![travelled(2), travelled(1)]).await;
    let got = take(&here, "app:shop", 1).await.remove(0).message;
    assert_eq!((got.hops, got.priority), (3, Priority::Emergency));
    assert!(dead_letters(&far, 1.0).await.contains("link west allows 2"));
}

#[tokio::test]
async fn a_full_queue_on_either_side_pauses_only_its_endpoint_and_spends_no_attempt() {
    let once = "retry: {maxAttempts: 1}";
    let near_routes = route("slow", "app:slow", "west:east/slow", once)
        + &route("fast", "app:fast", "west:east/fast", once)
        + &route("back", "west:east/back", "app:back", "queueMax: 10");
    let far_routes = route("slow", "app:east/slow", "app:local/slow", "queueMax: 10")
        + &route("fast", "app:east/fast", "app:local/fast", "")
        + &route("back", "app:local", "app:east/back", once);
    let Pair { here, there, near, far: _far } = pair("", &near_routes, &far_routes).await;
    send(&here, "app:slow", numbered(25)).await;
    send(&there, "app:local", numbered(25)).await;
    for direction in ["in", "out"] {
        await_metric(
            &near,
            &format!(r#"link_paused_endpoints{{direction="{direction}",transport="west"}}"#),
            1.0,
        )
        .await;
    }
    send(&here, "app:fast", numbered(100)).await;
    take(&there, "app:local/fast", 100).await;
    for taken in <[_; 2]>::from(tokio::join!(take(&there, "app:local/slow", 25), take(&here, "app:back", 25)))
    {
        assert!(
            taken
                .into_iter()
                .map(|each| each.message.body)
                .eq(numbered(25).into_iter().map(|each| each.body))
        );
    }
}

#[tokio::test]
async fn what_the_far_side_will_never_take_is_a_dead_letter_with_its_words() {
    let near_routes =
        route("a", "app:shop", "west:local", "") + &route("b", "app:shop", "west:east/nowhere", "");
    let Pair { here, near, far: _far, .. } = pair("", &near_routes, "").await;
    send(&here, "app:shop", numbered(1)).await;
    let letters = dead_letters(&near, 2.0).await;
    assert!(letters.contains("not among the endpoints of SwitchSecret east") && letters.contains("NO_ROUTE"));
}

#[tokio::test]
async fn a_wildcard_source_fetches_nothing_but_matches_what_other_routes_fetch() {
    let near_routes = route("one", "west:east/a", "app:one", "")
        + &route("all", "west:east/*", "app:all", "")
        + &route("idle", "west:east/b/*", "app:all", "");
    let far_routes = route("b", "app:local", "app:east/b", "") + &route("a", "app:local", "app:east/a", "");
    let Pair { here, there, near, far } = pair("", &near_routes, &far_routes).await;
    assert_eq!(near.log().matches("fetches only endpoints that a Route names in full").count(), 1);
    send(&there, "app:local", numbered(1)).await;
    assert_eq!(take(&here, "app:all", 1).await[0].source.as_str(), "west:east/a");
    assert_eq!(far.metric(r#"route_queue_depth{route="b"}"#).await, Some(1.0));
}

#[tokio::test]
async fn crashes_of_either_switch_in_mid_stream_lose_and_double_nothing() {
    const COUNT: usize = 20_000;
    let [near_routes, far_routes] = both_ways();
    let Pair { here, there, mut near, mut far } = pair("", &near_routes, &far_routes).await;
    for server in [&mut far, &mut near] {
        tokio::join!(
            send(&here, "app:shop", numbered(COUNT / 2)),
            send(&there, "app:local", numbered(COUNT / 2))
        );
        server.crash_and_restart().await;
    }
    for server in [&near, &far] {
        await_metric(server, r#"route_queue_depth{route="out"}"#, 0.0).await;
    }
    for server in [&near, &far] {
        assert_eq!(server.metric(r#"route_queue_depth{route="in"}"#).await, Some(COUNT as f64));
    }
}

#[tokio::test]
async fn the_example_carries_orders_west_and_parcels_back() {
    let example = |name| {
        fs::read_to_string(format!("{}/../examples/link/{name}.yaml", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    let west = Server::start(&example("west")).await;
    let east =
        Server::start(&example("east").replace("localhost:8900", &west.address("link").to_string())).await;
    let warehouse =
        connect(Options { key: Some("example-warehouse-key-make-your-own".into()), ..options(&west) }).await;
    east.publish("app:shop", "order 17").await;
    assert_eq!(take(&warehouse, "app:warehouse", 1).await[0].message.body, "order 17");
    send(&warehouse, "app:warehouse", vec![Message::new("parcel 17")]).await;
    assert_eq!(east.receive("app:shop?wait=1m").await[0]["body"], "parcel 17");
}
