//! The link listener, through the Rust client.

use std::time::Duration;

use rustix::process::Signal;
use tokio::time::timeout;
use turnout_client::{Authority, Batch, Client, Error, Flow, Options, Status, Subscription};
use turnout_wire::{Address, Code, Credit, Message, Outcome, Priority, Uuid, link::Peer};

use crate::support::{Server, eventually, key_of, manifest, orders, switch_secret};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn shop() -> Address {
    "app:shop".parse().unwrap()
}

pub fn billing() -> Address {
    "app:billing".parse().unwrap()
}

pub fn options(server: &Server) -> Options {
    Options::new(server.address("link").to_string())
}

fn options_as(server: &Server, name: &str) -> Options {
    Options { key: Some(key_of(name).into()), ..options(server) }
}

pub async fn connect(options: Options) -> Client {
    Client::connect(options).await.unwrap()
}

pub async fn publish(client: &Client, message: Message) -> Outcome {
    client.publish(&shop(), message).await.unwrap().await.unwrap()
}

pub async fn subscribe(client: &Client) -> Subscription {
    client
        .subscribe(billing(), PATIENCE, Flow::Prefetch(Credit { messages: 1000, bytes: 1 << 20 }))
        .await
        .unwrap()
}

pub async fn next(subscription: &mut Subscription) -> Batch {
    timeout(PATIENCE, subscription.next()).await.unwrap().unwrap()
}

/// Acknowledges and returns all that is queued for billing, by way of a last message that marks the end.
pub async fn drain(client: &Client) -> Vec<Message> {
    publish(client, Message { kind: "end".into(), priority: Priority::Background, ..Message::default() })
        .await;
    let (mut subscription, mut messages) = (subscribe(client).await, Vec::<Message>::new());
    while messages.pop_if(|last| last.kind == "end").is_none() {
        let batch = next(&mut subscription).await;
        messages.extend(batch.deliveries.iter().map(|delivery| delivery.message.clone()));
        batch.ack();
    }
    messages
}

pub async fn wait_for_refusals(server: &Server, code: Code, count: usize) {
    let series = format!(r#"requests_refused_total{{interface="link",reason="{code}"}}"#);
    eventually(&series, async || server.metric(&series).await.filter(|found| *found == count as f64)).await;
}

fn code(outcome: &Outcome) -> Option<Code> {
    if let Outcome::Refused(fault) = outcome { Some(fault.code) } else { None }
}

fn two_clients() -> String {
    orders() + &switch_secret("shop") + &switch_secret("billing")
}

/// Publishes numbers as fast as they are taken while the switch is ended three times.
async fn nothing_is_lost_or_doubled_across(signal: Signal) {
    let mut server = Server::start(&orders()).await;
    let client = connect(Options { window: 1 << 20, ..options(&server) }).await;
    let (stop, stopped) = tokio::sync::watch::channel(false);
    let publisher = client.clone();
    let publishing = tokio::spawn(async move {
        let mut outcomes = Vec::new();
        while !*stopped.borrow() {
            let numbers = (outcomes.len() * 50..).take(50).map(|number| Message::new(number.to_string()));
            outcomes.push(publisher.publish_all(&shop(), numbers.collect()).await.unwrap());
        }
        outcomes
    });
    for _ in 0..3 {
        eventually("load", async || {
            server.metric("messages_ingress_total").await.filter(|count| *count > 2000.0)
        })
        .await;
        assert_eq!(server.end(signal).await.success(), signal == Signal::TERM);
        server.run().await;
    }
    stop.send_replace(true);
    let mut acknowledged = Vec::new();
    for outcomes in publishing.await.unwrap() {
        for outcome in outcomes.await.unwrap() {
            let Outcome::Accepted { id, .. } = outcome else { panic!("{outcome:?}") };
            acknowledged.push((Some(id), acknowledged.len().to_string().into()));
        }
    }
    let arrived: Vec<_> =
        drain(&client).await.into_iter().map(|message| (message.id, message.body)).collect();
    assert_eq!(arrived.len(), acknowledged.len());
    assert!(arrived == acknowledged);
}

#[tokio::test]
async fn every_acknowledged_message_arrives_once_after_kills_under_load() {
    nothing_is_lost_or_doubled_across(Signal::KILL).await;
}

#[tokio::test]
async fn every_acknowledged_message_arrives_once_after_drains_under_load() {
    nothing_is_lost_or_doubled_across(Signal::TERM).await;
}

#[tokio::test]
async fn a_drain_waits_for_a_receiver_to_settle() {
    let mut server = Server::start(&orders()).await;
    let client = connect(options(&server)).await;
    publish(&client, Message::new("held")).await;
    let mut subscription = subscribe(&client).await;
    let batch = next(&mut subscription).await;
    server.signal(Signal::TERM);
    eventually("the drain", async || server.logged("draining").pop()).await;
    batch.ack();
    drop(subscription);
    assert!(server.end(Signal::TERM).await.success());
    server.run().await;
    assert_eq!(drain(&client).await, []);
}

#[tokio::test]
async fn each_settlement_has_its_effect() {
    let route = "sources: ['app:shop'], destinations: ['app:billing'], retry: {backoff: [1ms]}";
    let mut server = Server::start(&manifest("Route", "orders", route)).await;
    let client = connect(options(&server)).await;
    publish(&client, Message::new("refused in the end")).await;
    let mut subscription = subscribe(&client).await;
    next(&mut subscription).await.release();
    let batch = next(&mut subscription).await;
    assert_eq!(batch.deliveries[0].attempt, 1);
    batch.nack("busy", Duration::ZERO);
    let batch = next(&mut subscription).await;
    assert_eq!(batch.deliveries[0].attempt, 2);
    batch.reject("never");
    publish(&client, Message::new("taken")).await;
    next(&mut subscription).await.ack();
    client.close().await.unwrap();
    assert_eq!(server.metric(r#"dead_letters_total{reason="DESTINATION_REFUSED"}"#).await, Some(1.0));
    server.crash_and_restart().await;
    assert_eq!(drain(&connect(options(&server)).await).await, []);
}

#[tokio::test]
async fn loopback_serves_tls_and_plain_on_one_port() {
    let mut server = Server::new(&two_clients());
    let authority = Some(Authority::from_pem(server.use_tls().as_bytes()).unwrap());
    server.run().await;
    let secure = Options { authority, server_name: Some("localhost".into()), ..options_as(&server, "shop") };
    let body = vec![7; 3 << 20];
    publish(&connect(secure.clone()).await, Message::new(body.clone())).await;
    let mut subscription = subscribe(&connect(options_as(&server, "billing")).await).await;
    assert!(next(&mut subscription).await.deliveries[0].message.body == body);
    let error = Client::connect(Options { server_name: Some("other".into()), ..secure }).await.err().unwrap();
    assert!(error.to_string().contains("not valid for name"), "{error}");
}

#[tokio::test]
async fn a_wrong_or_missing_key_is_refused_and_counted() {
    let server = Server::start(&two_clients()).await;
    assert!(matches!(Client::connect(options_as(&server, "stranger")).await, Err(Error::WrongKey(_))));
    assert!(matches!(Client::connect(options(&server)).await, Err(Error::NoKey(_))));
    wait_for_refusals(&server, Code::Unauthenticated, 2).await;
    assert!(!server.log().contains("0123456789abcdef"));
}

#[tokio::test]
async fn a_client_cannot_act_as_another_s_endpoint() {
    let server = Server::start(&two_clients()).await;
    let (seller, biller) =
        (connect(options_as(&server, "shop")).await, connect(options_as(&server, "billing")).await);
    assert_eq!(code(&publish(&biller, Message::new("forged")).await), Some(Code::Forbidden));
    let refusal = seller.subscribe(billing(), PATIENCE, Flow::Manual).await.err().unwrap();
    assert_eq!(refusal.to_string(), "FORBIDDEN: app:billing is not among the endpoints of SwitchSecret shop");
    wait_for_refusals(&server, Code::Forbidden, 2).await;
    publish(&seller, Message::new("real")).await;
    assert_eq!(next(&mut subscribe(&biller).await).await.deliveries[0].message.body, "real");
}

#[tokio::test]
async fn a_withdrawn_key_cuts_only_its_connections_and_a_new_one_resumes_them() {
    let server = Server::start(&two_clients()).await;
    let (seller, biller) =
        (connect(options_as(&server, "shop")).await, connect(options_as(&server, "billing")).await);
    let (mut subscription, bystander) = (subscribe(&biller).await, seller.status());
    server.reload(&two_clients().replace(&key_of("billing"), &key_of("rotated"))).await;
    let mut status = biller.status();
    let locked_out = status.wait_for(|status| matches!(status, Status::Connecting(Some(Error::WrongKey(_)))));
    drop(timeout(PATIENCE, locked_out).await.unwrap().unwrap());
    publish(&seller, Message::new("after")).await;
    assert!(!bystander.has_changed().unwrap());
    biller.set_key(key_of("rotated").into());
    assert_eq!(next(&mut subscription).await.deliveries[0].message.body, "after");
}

#[tokio::test]
async fn a_withdrawn_endpoint_ends_its_subscription() {
    let server = Server::start(&two_clients()).await;
    let mut subscription = subscribe(&connect(options_as(&server, "billing")).await).await;
    let narrowed = manifest("SwitchSecret", "billing", "endpoints: ['app:other']");
    server.reload(&two_clients().replace(&manifest("SwitchSecret", "billing", ""), &narrowed)).await;
    let ended = timeout(PATIENCE, subscription.next()).await.unwrap();
    assert!(matches!(ended, Err(Error::Refused(fault)) if fault.code == Code::Forbidden));
}

#[tokio::test]
async fn another_switch_keeps_ids_but_has_a_hop_ceiling_and_no_emergency() {
    let server = Server::start(&orders()).await;
    let id = Some(Uuid::from_u128(7));
    let urgent = |hops| Message { id, hops, priority: Priority::Emergency, ..Message::default() };
    let relay = connect(Options { peer: Peer::Switch, ..options(&server) }).await;
    let outcomes =
        relay.publish_all(&shop(), vec![urgent(5), urgent(4), urgent(6)]).await.unwrap().await.unwrap();
    assert_eq!(
        outcomes.iter().map(code).collect::<Vec<_>>(),
        [Some(Code::HopLimit), None, Some(Code::HopLimit)]
    );
    let application = connect(options(&server)).await;
    publish(&application, urgent(5)).await;
    let arrived: Vec<_> =
        drain(&application).await.iter().map(|message| (message.priority, message.id == id)).collect();
    assert_eq!(arrived, [(Priority::Emergency, false), (Priority::High, true)]);
}

#[tokio::test]
async fn a_raised_size_limit_reaches_an_open_connection() {
    let limited = |size| orders() + &manifest("Switch", "default", &format!("maxMessage: {size}"));
    let server = Server::start(&limited("1Mi")).await;
    let (client, large) = (connect(options(&server)).await, Message::new(vec![0; 2 << 20]));
    assert_eq!(code(&publish(&client, large.clone()).await), Some(Code::PayloadTooLarge));
    server.reload(&limited("2Mi")).await;
    eventually("the new limit", async || {
        code(&publish(&client, large.clone()).await).is_none().then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_message_that_crashes_its_receiver_uses_up_its_attempts_and_spares_those_behind_it() {
    let route = "sources: ['app:shop'], destinations: ['app:billing'], retry: {maxAttempts: 1}";
    let server = Server::start(&manifest("Route", "orders", route)).await;
    let client = connect(options(&server)).await;
    for body in ["poison", "innocent"] {
        publish(&client, Message::new(body)).await;
    }
    let options = options(&server);
    // Its runtime ends with the deliveries in hand, so no goodbye is sent.
    let crash = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _held = runtime.block_on(async {
            let mut subscription = subscribe(&connect(options).await).await;
            (next(&mut subscription).await, subscription)
        });
        drop(runtime);
    };
    tokio::task::spawn_blocking(crash).await.unwrap();
    let rest = server.receive("app:billing?max=10&wait=1m").await;
    assert_eq!((rest.len(), &rest[0]["body"], &rest[0]["attempt"]), (1, &"innocent".into(), &1.into()));
    assert_eq!(server.metric("retries_exhausted_total").await, Some(1.0));
}
