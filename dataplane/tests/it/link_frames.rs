//! The link listener, through frames that the Rust client would never send.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use turnout_wire::{
    Bytes, BytesMut, Code, Credit, Message, Uuid,
    frame::{FrameType, HEADER_BYTES, MAX_PAYLOAD_BYTES, Version},
    handshake::{self, Channel, DEVELOPMENT_KEY, Session},
    link::{PLAIN_GREETING, Payload, Peer, Publish, Reply, Request},
};

use crate::{
    link::{PATIENCE, billing, connect, drain, options, publish, shop, wait_for_refusals},
    support::{Server, eventually, orders},
};

const CHANNEL: Channel = Channel { version: Version::Link, tls_binding: None };

/// A client whose every byte the test chooses. All have the same producer id.
struct Raw {
    tcp: TcpStream,
    session: Session,
}

async fn read_frame(tcp: &mut TcpStream) -> ([u8; HEADER_BYTES], Bytes) {
    let mut header = [0; HEADER_BYTES];
    timeout(PATIENCE, tcp.read_exact(&mut header)).await.unwrap().unwrap();
    let mut payload = vec![0; u32::from_be_bytes(header[12..16].try_into().unwrap()) as usize];
    tcp.read_exact(&mut payload).await.unwrap();
    (header, payload.into())
}

async fn dial(server: &Server, first_bytes: &[u8]) -> TcpStream {
    let mut tcp = TcpStream::connect(server.address("link")).await.unwrap();
    tcp.write_all(first_bytes).await.unwrap();
    tcp
}

async fn wait_for_close(mut tcp: TcpStream) {
    // A reset is a close too.
    timeout(PATIENCE, tcp.read_to_end(&mut Vec::new())).await.expect("the connection stayed open").ok();
}

impl Raw {
    async fn open(server: &Server) -> Self {
        let mut tcp = dial(server, PLAIN_GREETING).await;
        let client =
            handshake::Client { channel: CHANNEL, nonce: [1; 32], router: Uuid::max(), key: DEVELOPMENT_KEY };
        let (header, payload) = read_frame(&mut tcp).await;
        let (hello, answered) = client.answer(&CHANNEL.header(header).unwrap(), payload).unwrap();
        tcp.write_all(&hello).await.unwrap();
        let (header, payload) = read_frame(&mut tcp).await;
        let mut raw =
            Self { tcp, session: answered.finish(&CHANNEL.header(header).unwrap(), payload).unwrap() };
        raw.session.opener.set_limit(MAX_PAYLOAD_BYTES);
        raw.send(&Request::Open(Peer::Application)).await;
        assert!(matches!(raw.reply().await, Reply::Welcome(_)));
        raw
    }

    fn seal(&mut self, kind: FrameType, payload: impl FnOnce(&mut BytesMut)) -> BytesMut {
        let mut wire = BytesMut::new();
        self.session.sealer.seal(kind, Uuid::nil(), &mut wire, payload);
        wire
    }

    fn frame(&mut self, request: &Request) -> BytesMut {
        self.seal(request.kind(), |out| request.encode(out))
    }

    async fn send(&mut self, request: &Request) {
        let wire = self.frame(request);
        self.tcp.write_all(&wire).await.unwrap();
    }

    async fn reply(&mut self) -> Reply {
        let (header, payload) = read_frame(&mut self.tcp).await;
        let opener = &mut self.session.opener;
        Reply::decode(&opener.open(&opener.header(header).unwrap(), payload).unwrap()).unwrap()
    }

    /// The message of the error that ends the connection.
    async fn ending(mut self) -> String {
        loop {
            if let Reply::Error(fault) = self.reply().await {
                wait_for_close(self.tcp).await;
                return fault.message;
            }
        }
    }
}

fn batch(seq: u64, body: &'static str) -> Request {
    Request::Publish(Publish {
        seq,
        oldest_unanswered: 0,
        source: shop(),
        messages: vec![Message::new(body)],
    })
}

async fn queued_bodies(server: &Server) -> Vec<Bytes> {
    drain(&connect(options(server)).await).await.into_iter().map(|message| message.body).collect()
}

#[tokio::test]
async fn a_resend_gets_its_first_answer_even_after_a_crash() {
    let mut server = Server::start(&orders()).await;
    let mut first = Raw::open(&server).await;
    first.send(&batch(0, "once")).await;
    let answer = first.reply().await;
    for _ in 0..2 {
        let mut again = Raw::open(&server).await;
        again.send(&batch(0, "once")).await;
        assert_eq!(again.reply().await, answer);
        server.crash_and_restart().await;
    }
    assert_eq!(queued_bodies(&server).await, ["once"]);
}

#[tokio::test]
async fn a_bad_frame_ends_its_own_connection_and_names_the_cause() {
    type Spoil = fn(&mut Raw) -> BytesMut;
    fn altered(raw: &mut Raw, place: usize, byte: u8) -> BytesMut {
        let mut wire = raw.frame(&batch(9, "bad"));
        wire[place] = byte;
        wire
    }
    let cases: [(&str, Spoil); 9] = [
        ("not the link protocol", |raw| altered(raw, 0, 2)),
        ("no frame type 0x04", |raw| altered(raw, 1, FrameType::Rekey as u8)),
        ("over the limit", |raw| altered(raw, 12, 0x7f).split_to(HEADER_BYTES)),
        ("authentication code", |raw| altered(raw, HEADER_BYTES, 8)),
        ("frame 2 came when frame 3 was due", |raw| raw.frame(&batch(0, "replayed")).repeat(2)[..].into()),
        ("frame 3 came when frame 2 was due", |raw| {
            (raw.frame(&Request::Heartbeat), raw.frame(&batch(9, "bad"))).1
        }),
        ("ends in the middle", |raw| raw.seal(FrameType::Publish, |out| out.extend([0]))),
        ("frame type for a client", |raw| raw.seal(FrameType::Welcome, |_| {})),
        ("a second Open", |raw| raw.frame(&Request::Open(Peer::Switch))),
    ];
    let server = Server::start(&orders()).await;
    let bystander = connect(options(&server)).await;
    for (cause, spoil) in cases {
        let mut raw = Raw::open(&server).await;
        let wire = spoil(&mut raw);
        raw.tcp.write_all(&wire).await.unwrap();
        let ending = raw.ending().await;
        assert!(ending.contains(cause), "{ending}");
    }
    wait_for_refusals(&server, Code::BadRequest, cases.len()).await;
    let arrived: Vec<_> = drain(&bystander).await.into_iter().map(|message| message.body).collect();
    assert_eq!(arrived, ["replayed"]);
}

#[tokio::test]
async fn a_stranger_gets_no_further_than_the_greeting_or_a_short_hello() {
    let server = Server::start(&orders()).await;
    wait_for_close(dial(&server, b"GET / HTTP/1.1\r\n\r\n").await).await;
    let mut long_hello = [0; HEADER_BYTES];
    (long_hello[0], long_hello[1], long_hello[13]) = (3, FrameType::HelloClient as u8, 1);
    wait_for_close(dial(&server, &[PLAIN_GREETING, &long_hello].concat()).await).await;
    wait_for_refusals(&server, Code::BadRequest, 2).await;
    assert!(server.log().contains("a frame of 65536 bytes is over the limit of 256"));
}

#[tokio::test]
async fn stalled_handshakes_and_frames_are_cut_and_hold_up_nobody() {
    let server = Server::start(&orders()).await;
    let mut stalled = Vec::new();
    for length in 0..100 {
        stalled.push(dial(&server, &PLAIN_GREETING[..length % (PLAIN_GREETING.len() + 1)]).await);
    }
    let mut slow = Raw::open(&server).await;
    let wire = slow.frame(&batch(0, "never finished"));
    slow.tcp.write_all(&wire[..HEADER_BYTES + 1]).await.unwrap();

    assert!(queued_bodies(&server).await.is_empty());
    assert!(server.logged("refused a link connection").is_empty(), "it had to wait for them");

    // A byte now and then must not stretch the time for a handshake.
    let mut trickle = dial(&server, PLAIN_GREETING).await;
    for _ in 0..HEADER_BYTES - 1 {
        if trickle.write_all(&[3]).await.is_err() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    assert!(trickle.write_all(&[3]).await.is_err());
    assert_eq!(slow.ending().await, "a frame came too slowly");
    for tcp in stalled {
        wait_for_close(tcp).await;
    }
    wait_for_refusals(&server, Code::BadRequest, 101).await;
}

#[tokio::test]
async fn a_receiver_that_does_not_read_leaves_the_backlog_to_others() {
    const COUNT: usize = 320;
    let route = "sources: ['app:shop'], destinations: ['app:billing'], retry: {backoff: [1h]}";
    let server = Server::start(&crate::support::manifest("Route", "orders", route)).await;
    let mut deaf = Raw::open(&server).await;
    deaf.send(&Request::Subscribe { subscription: 1, destination: billing(), lease: PATIENCE * 10 }).await;
    deaf.send(&Request::Credit { subscription: 1, credit: Credit { messages: u32::MAX, bytes: u64::MAX } })
        .await;
    assert_eq!(deaf.reply().await, Reply::Subscribed { subscription: 1 });
    let client = connect(options(&server)).await;
    for _ in 0..COUNT {
        publish(&client, Message::new(vec![0; 128 << 10])).await;
    }
    // The rest is in the window, and in the sockets' buffers.
    let left = drain(&client).await.len();
    assert!(left > COUNT / 4 && left < COUNT, "{left}");
    drop(deaf);
    let open = r#"connections{interface="link"}"#;
    eventually("the close", async || server.metric(open).await.filter(|open| *open == 1.0)).await;
    assert_eq!(drain(&client).await.len(), COUNT - left - 1);
    assert_eq!(server.metric("retries_total").await, Some(1.0), "the oldest that it held has failed");
}
