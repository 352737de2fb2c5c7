//! A router that sends and reads single frames.

use std::{collections::VecDeque, net::SocketAddr, time::Duration};

use bytes::{Buf, BufMut};
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};
use turnout_client::net::{self, Connection, NetError};
use turnout_wire::{
    Uuid,
    frame::{Frame, FrameType, Version},
    handshake::DEVELOPMENT_KEY,
};

use crate::support::{Server, eventually, key_of, manifest};

pub const V1: Version = Version::Edri1;
pub const V2: Version = Version::Edri2;
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn new_id() -> Uuid {
    Uuid::from_u128(rand::random())
}

pub fn switch(spec: &str) -> String {
    manifest("Switch", "default", spec)
}

pub fn port(server: &Server, version: Version) -> SocketAddr {
    server.address(if version == V2 { "edri" } else { "edri-other" })
}

pub async fn status(server: &Server) -> Value {
    serde_json::from_str(&server.status_page("/status").await).unwrap()
}

/// What `/status` says of one router.
pub async fn status_of(server: &Server, router: Uuid) -> Option<Value> {
    let mut routers = status(server).await["connections"].as_array().unwrap().clone().into_iter();
    routers.find(|entry| entry["router_id"] == router.to_string())
}

pub async fn until_metric(server: &Server, series: &str, value: u32) {
    let what = format!("{series} to be {value}");
    eventually(&what, async || (server.metric(series).await == Some(value.into())).then_some(())).await;
}

pub async fn until_counted(server: &Server, series: &str) {
    eventually(series, async || server.metric(series).await.filter(|count| *count > 0.0)).await;
}

pub fn dropped(reason: &str) -> String {
    format!("edri_dropped_total{{reason=\"{reason}\"}}")
}

pub struct Peer {
    pub id: Uuid,
    pub connection: Connection,
    version: Version,
    /// Read while waiting for something else.
    events: VecDeque<(Uuid, String)>,
    pub acks: VecDeque<Uuid>,
}

impl Peer {
    pub async fn dial(address: SocketAddr, version: Version, key: &[u8], id: Uuid) -> Result<Self, NetError> {
        let connection = net::dial(TcpStream::connect(address).await?, version, None, key, id).await?;
        Ok(Self { id, connection, version, events: VecDeque::new(), acks: VecDeque::new() })
    }

    /// In development mode.
    pub async fn join(server: &Server, version: Version) -> Self {
        Self::rejoin(server, version, new_id()).await
    }

    pub async fn rejoin(server: &Server, version: Version, id: Uuid) -> Self {
        Self::dial(port(server, version), version, DEVELOPMENT_KEY, id).await.unwrap()
    }

    pub async fn of(server: &Server, secret: &str, version: Version) -> Self {
        Self::dial(port(server, version), version, key_of(secret).as_bytes(), new_id()).await.unwrap()
    }

    /// Returns its id, once the switch has closed too.
    pub async fn leave(mut self) -> Uuid {
        timeout(PATIENCE, self.connection.close()).await.unwrap().unwrap();
        self.id
    }

    pub fn queue(&mut self, delivery: Uuid, target: Uuid, body: &str) {
        self.connection.writer.queue_with(FrameType::Event, target, |out| {
            out.put_slice(if self.version == V2 { delivery.as_bytes() } else { &[] });
            out.put_slice(body.as_bytes());
        });
    }

    pub async fn flush(&mut self) {
        timeout(PATIENCE, self.connection.writer.flush()).await.expect("the switch does not read").unwrap();
    }

    pub async fn frame(&mut self, kind: FrameType, target: Uuid, payload: &str) {
        self.connection.writer.queue_with(kind, target, |out| out.put_slice(payload.as_bytes()));
        self.flush().await;
    }

    pub async fn demand(&mut self, body: &str) {
        self.frame(FrameType::Demands, Uuid::nil(), body).await;
    }

    /// Returns the delivery id.
    pub async fn send(&mut self, target: Uuid, body: &str) -> Uuid {
        let delivery = new_id();
        self.queue(delivery, target, body);
        self.flush().await;
        delivery
    }

    /// Sends an event, and waits for its ACK.
    pub async fn send_acked(&mut self, target: Uuid, body: &str) {
        let delivery = self.send(target, body).await;
        assert_eq!(self.ack().await, delivery);
    }

    /// Returns once the switch has dealt with all that was sent, and asserts that nothing else came.
    pub async fn expect_nothing(&mut self) {
        let delivery = self.send(self.id, "to myself").await;
        self.expect(&["to myself"]).await;
        if self.version == V2 {
            assert_eq!(self.ack().await, delivery);
        }
    }

    async fn read(&mut self) -> Result<(), NetError> {
        let frame = timeout(PATIENCE, self.connection.reader.frame()).await.expect("nothing came")?;
        match frame {
            Frame { kind: FrameType::Ack, target, .. } => self.acks.push_back(target),
            Frame { kind, target, mut payload } => {
                assert_eq!((kind, target), (FrameType::Event, Uuid::nil()));
                let id = if self.version == V2 { payload.get_u128() } else { 0 };
                self.events.push_back((Uuid::from_u128(id), String::from_utf8(payload.into()).unwrap()));
            }
        }
        Ok(())
    }

    pub async fn ack(&mut self) -> Uuid {
        while self.acks.is_empty() {
            self.read().await.unwrap();
        }
        self.acks.pop_front().unwrap()
    }

    /// The next event and its delivery id, which is not ACKed.
    pub async fn peek(&mut self) -> (Uuid, String) {
        while self.events.is_empty() {
            self.read().await.unwrap();
        }
        self.events.pop_front().unwrap()
    }

    pub async fn receive(&mut self) -> String {
        let (id, body) = self.peek().await;
        if self.version == V2 {
            self.frame(FrameType::Ack, id, "").await;
        }
        body
    }

    pub async fn expect(&mut self, bodies: &[&str]) {
        for body in bodies {
            assert_eq!(self.receive().await, *body);
        }
    }

    /// Reads until the switch closes its direction. A reset fails.
    pub async fn until_half_closed(&mut self) {
        loop {
            if let Err(error) = self.read().await {
                return assert!(matches!(error, NetError::Closed), "{error}");
            }
        }
    }
}
