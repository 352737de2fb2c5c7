//! The client against a scripted switch, which can break a connection at exactly the awkward moment.
#![cfg(test)]

use std::{sync::Arc, time::Duration};

use tokio::{io::AsyncWriteExt, net::TcpListener, time::timeout};
use turnout_client::{
    Authority, Client, Error, Flow, Options, Subscription,
    net::{Connection, NetError, accept_edri, accept_link, crypto_provider, dial},
    wire::{
        Address, Code, Credit, Delivery, Fault, Message, Outcome, Settlement, Uuid,
        frame::{FrameType, Version},
        handshake::DEVELOPMENT_KEY,
        link::{Peer, Publish, Reply, Request, Welcome},
    },
};

const PATIENCE: Duration = Duration::from_secs(30);

struct Switch {
    listener: TcpListener,
    key: &'static [u8],
    tls: Option<Arc<rustls::ServerConfig>>,
    heartbeat: Duration,
}

struct Link {
    connection: Connection,
    producer: Uuid,
}

impl Switch {
    async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        Self { listener, key: DEVELOPMENT_KEY, tls: None, heartbeat: PATIENCE }
    }

    fn options(&self) -> Options {
        Options::new(self.listener.local_addr().unwrap().to_string())
    }

    fn issue_certificate(&mut self) -> Authority {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = rustls::pki_types::PrivatePkcs8KeyDer::from(issued.signing_key.serialize_der());
        let config = rustls::ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        self.tls = Some(config.with_single_cert(vec![issued.cert.der().clone()], key.into()).unwrap().into());
        Authority::from_pem(issued.cert.pem().as_bytes()).unwrap()
    }

    async fn accept(&self) -> Option<Link> {
        let (tcp, _) = timeout(PATIENCE, self.listener.accept()).await.unwrap().unwrap();
        let hello = accept_link(tcp, self.tls.clone()).await.ok()?;
        let Some(((), proven)) = hello.identify([((), self.key)]) else {
            hello.refuse(&Fault::new(Code::Unauthenticated, "unknown key")).await;
            return None;
        };
        let mut link =
            Link { producer: proven.router, connection: hello.admit(proven, 8 << 20).await.unwrap() };
        assert_eq!(link.request().await, Request::Open(Peer::Application));
        link.reply(Reply::Welcome(Welcome::new(4 << 20, self.heartbeat))).await;
        Some(link)
    }

    async fn connect(&self, options: Options) -> (Client, Link) {
        let (client, link) = tokio::join!(Client::connect(options), self.accept());
        (client.unwrap(), link.unwrap())
    }

    async fn refusal(&self, options: Options) -> Error {
        tokio::join!(Client::connect(options), self.accept()).0.err().unwrap()
    }
}

impl Link {
    async fn request(&mut self) -> Request {
        timeout(PATIENCE, self.connection.reader.receive()).await.unwrap().unwrap()
    }

    async fn reply(&mut self, reply: Reply) {
        self.connection.writer.queue(&reply);
        self.connection.writer.flush().await.unwrap();
    }

    async fn batch(&mut self) -> Publish {
        let Request::Publish(publish) = self.request().await else { panic!("not a batch") };
        publish
    }

    async fn answer(&mut self, batch: &Publish) {
        self.reply(Reply::Outcomes { seq: batch.seq, outcomes: vec![accepted(); batch.messages.len()] })
            .await;
    }

    /// Accepts a subscription, and returns how many messages it asks for.
    async fn subscribed(&mut self) -> u32 {
        assert!(matches!(self.request().await, Request::Subscribe { subscription: 0, .. }));
        self.reply(Reply::Subscribed { subscription: 0 }).await;
        self.credit().await
    }

    async fn credit(&mut self) -> u32 {
        let Request::Credit { credit, .. } = self.request().await else { panic!("not credit") };
        credit.messages
    }

    async fn deliver(&mut self, receipts: &[u64]) {
        let delivery = |&receipt| Delivery {
            receipt,
            source: address(),
            route: "route".into(),
            destination: address(),
            attempt: 1,
            message: Message::new("body"),
        };
        self.reply(Reply::Deliveries {
            subscription: 0,
            deliveries: receipts.iter().map(delivery).collect(),
        })
        .await;
    }
}

fn address() -> Address {
    "app:test".parse().unwrap()
}

fn accepted() -> Outcome {
    Outcome::Accepted { id: Uuid::nil(), deliveries: 1, refused: vec![] }
}

fn settle(receipts: &[u64], settlement: Settlement) -> Request {
    Request::Settle { receipts: receipts.iter().copied().collect(), settlement, confirm: None }
}

async fn subscribe(client: &Client, link: &mut Link, messages: u32) -> Subscription {
    let flow = Flow::Prefetch(Credit { messages, bytes: 1000 });
    let (subscription, asked) = tokio::join!(client.subscribe(address(), PATIENCE, flow), link.subscribed());
    assert_eq!(asked, messages);
    subscription.unwrap()
}

#[tokio::test]
async fn an_unanswered_batch_is_resent_unchanged_by_the_same_producer() {
    let switch = Switch::new().await;
    let (client, mut first) = switch.connect(switch.options()).await;
    let outcome = client.publish(&address(), Message::new("once")).await.unwrap();
    let sent = (first.producer, first.batch().await);
    drop(first);
    let mut second = switch.accept().await.unwrap();
    assert_eq!((second.producer, second.batch().await), sent);
    second.answer(&sent.1).await;
    assert_eq!(outcome.await.unwrap(), accepted());
}

#[tokio::test]
async fn a_long_list_crosses_tls_in_order_and_its_invalid_message_is_refused_alone() {
    let mut switch = Switch::new().await;
    let authority = Some(switch.issue_certificate());
    let (client, mut link) = switch.connect(Options { authority, ..switch.options() }).await;
    let mut valid: Vec<_> = (0..10_000).map(|number| Message::new(number.to_string())).collect();
    valid.push(Message::new(vec![7; 3 << 20]));
    let mut messages = valid.clone();
    messages.insert(5, Message { headers: vec![Default::default(); 65], ..Message::default() });
    let outcomes = client.publish_all(&address(), messages).await.unwrap();
    let mut received = Vec::new();
    while received.len() < valid.len() {
        let batch = link.batch().await;
        link.answer(&batch).await;
        received.extend(batch.messages);
    }
    assert!(received == valid);
    let mut outcomes = outcomes.await.unwrap();
    assert!(matches!(outcomes.remove(5), Outcome::Refused(_)));
    assert!(outcomes == vec![accepted(); valid.len()]);
}

#[tokio::test]
async fn publishing_waits_while_the_window_is_full() {
    let switch = Switch::new().await;
    let (client, mut link) = switch.connect(Options { window: 1, ..switch.options() }).await;
    let source = address();
    drop(client.publish(&source, Message::new("first")).await.unwrap());
    let mut second = Box::pin(client.publish(&source, Message::new("second")));
    let batch = link.batch().await;
    assert!(timeout(Duration::ZERO, &mut second).await.is_err());
    link.answer(&batch).await;
    assert!(second.await.is_ok());
}

#[tokio::test]
async fn giving_up_fails_what_waits_and_names_the_cause() {
    let mut switch = Switch::new().await;
    let (client, link) =
        switch.connect(Options { give_up_after: Duration::from_secs(1), ..switch.options() }).await;
    let outcome = client.publish(&address(), Message::new("lost")).await.unwrap();
    switch.key = b"rotated";
    drop(link);
    tokio::spawn(async move { while switch.accept().await.is_none() {} });
    let Err(Error::GaveUp { cause, .. }) = outcome.await else { panic!("did not give up") };
    assert!(matches!(*cause, Error::NoKey(_)), "{cause}");
    assert!(matches!(client.publish(&address(), Message::default()).await, Err(Error::GaveUp { .. })));
}

#[tokio::test]
async fn a_new_key_and_authority_are_used_at_the_next_connection() {
    let mut switch = Switch::new().await;
    let authority = Some(switch.issue_certificate());
    let (client, link) = switch.connect(Options { authority, ..switch.options() }).await;
    switch.key = b"rotated";
    client.set_key("rotated".into());
    client.set_authority(switch.issue_certificate());
    drop(link);
    assert!(switch.accept().await.is_some());
}

#[tokio::test]
async fn a_silent_switch_gets_heartbeats_and_is_then_dialled_again() {
    let switch = Switch { heartbeat: Duration::from_millis(20), ..Switch::new().await };
    let (_client, mut link) = switch.connect(switch.options()).await;
    assert_eq!(link.request().await, Request::Heartbeat);
    assert_eq!(switch.accept().await.unwrap().producer, link.producer);
}

#[tokio::test]
async fn a_receipt_is_never_settled_on_a_later_connection_and_credit_carries_over() {
    let switch = Switch::new().await;
    let (client, mut link) = switch.connect(switch.options()).await;
    let mut subscription = subscribe(&client, &mut link, 5).await;
    link.deliver(&[1, 2]).await;
    link.deliver(&[3]).await;
    let stale = subscription.next().await.unwrap();
    assert_eq!(link.credit().await, 2);
    drop(link);
    let mut link = switch.accept().await.unwrap();
    assert_eq!(link.subscribed().await, 5);
    assert!(matches!(stale.settler.confirm().await, Err(Error::SettlementLost)));
    stale.ack();
    link.deliver(&[9]).await;
    subscription.next().await.unwrap().reject("no");
    assert_eq!(link.credit().await, 1);
    assert_eq!(link.request().await, settle(&[9], Settlement::Rejected { detail: "no".into() }));
}

#[tokio::test]
async fn closing_releases_what_was_never_taken_and_waits_for_the_disk() {
    let switch = Switch::new().await;
    let (client, mut link) = switch.connect(switch.options()).await;
    let mut subscription = subscribe(&client, &mut link, 5).await;
    link.deliver(&[1]).await;
    subscription.next().await.unwrap().ack();
    let closing = tokio::spawn(async move { client.close().await });
    link.credit().await;
    assert_eq!(link.request().await, settle(&[1], Settlement::Delivered));
    assert_eq!(link.request().await, Request::Unsubscribe { subscription: 0 });
    link.deliver(&[2, 3]).await;
    link.reply(Reply::Unsubscribed { subscription: 0, fault: None }).await;
    assert_eq!(link.request().await, settle(&[2, 3], Settlement::Released));
    let Request::Settle { confirm: Some(confirm), .. } = link.request().await else {
        panic!("no confirmation")
    };
    assert!(!closing.is_finished());
    link.reply(Reply::Settled { confirm }).await;
    assert!(matches!(link.connection.reader.frame().await, Err(NetError::Closed)));
    drop(link);
    closing.await.unwrap().unwrap();
}

#[tokio::test]
async fn closing_reports_a_settlement_that_was_never_confirmed() {
    let switch = Switch::new().await;
    let (client, mut link) = switch.connect(switch.options()).await;
    let mut subscription = subscribe(&client, &mut link, 1).await;
    link.deliver(&[1]).await;
    subscription.next().await.unwrap().ack();
    drop(link);
    assert!(matches!(client.close().await, Err(Error::SettlementLost)));
}

#[tokio::test]
async fn a_switch_that_ignores_credit_ends_the_client() {
    let switch = Switch::new().await;
    let (client, mut link) = switch.connect(switch.options()).await;
    let mut subscription = subscribe(&client, &mut link, 1).await;
    link.deliver(&[1, 2]).await;
    assert!(matches!(subscription.next().await, Err(Error::Protocol(_))));
}

#[tokio::test]
async fn a_wrong_key_or_certificate_is_named() {
    let mut switch = Switch::new().await;
    let error = switch.refusal(Options { key: Some("wrong".into()), ..switch.options() }).await;
    assert!(matches!(error, Error::WrongKey(_)), "{error}");

    let options = Options { authority: Some(switch.issue_certificate()), ..switch.options() };
    switch.issue_certificate();
    let error = switch.refusal(options.clone()).await;
    assert!(error.to_string().contains("invalid peer certificate"), "{error}");

    switch.tls = None;
    let error = switch.refusal(options).await;
    assert!(matches!(error, Error::TlsUnexpected(_)), "{error}");
}

#[tokio::test]
async fn a_port_that_serves_something_else_is_named() {
    let switch = Switch::new().await;
    let edri = async { accept_edri(switch.listener.accept().await.unwrap().0, Version::Edri2).await.is_ok() };
    let (client, _) = tokio::join!(Client::connect(switch.options()), edri);
    assert!(client.err().unwrap().to_string().ends_with("is not a link port: it speaks EDRI version 2"));

    let http = async {
        let (mut tcp, _) = switch.listener.accept().await.unwrap();
        tcp.write_all(b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
            .await
            .unwrap();
        tcp
    };
    let (client, _) = tokio::join!(Client::connect(switch.options()), http);
    assert!(client.err().unwrap().to_string().ends_with("it speaks HTTP"));
}

#[tokio::test]
async fn a_refused_connection_is_named() {
    // Bound but not listening, so that no other test can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let error = Client::connect(Options::new(socket.local_addr().unwrap().to_string())).await.err().unwrap();
    assert!(error.to_string().contains("refused"), "{error}");
}

#[tokio::test]
async fn edri_frames_cross_the_same_glue() {
    let Switch { listener, key, .. } = Switch::new().await;
    let tcp = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let accepting = async {
        let hello = accept_edri(listener.accept().await.unwrap().0, Version::Edri1).await.unwrap();
        let (index, proven) = hello.identify([&b"other"[..], key].into_iter().enumerate()).unwrap();
        assert_eq!((index, proven.router), (1, Uuid::max()));
        hello.admit(proven, 4).await.unwrap()
    };
    let (client, mut server) = tokio::join!(dial(tcp, Version::Edri1, None, key, Uuid::max()), accepting);
    let mut writer = client.unwrap().writer;
    for body in ["four", "five!"] {
        writer.queue_with(FrameType::Event, Uuid::nil(), |out| out.extend_from_slice(body.as_bytes()));
    }
    writer.flush().await.unwrap();
    assert_eq!(server.reader.header().await.unwrap().length(), 4);
    assert_eq!(server.reader.frame().await.unwrap().payload, "four");
    assert_eq!(
        server.reader.header().await.err().unwrap().to_string(),
        "a frame of 5 bytes is over the limit of 4"
    );
}
