//! HTTP/1.1 with the least work in the client, since it shares the cores with the server. A full client
//! costs more than a bare handler does, and would make every server look alike.

use std::{borrow::Cow, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::{Bytes, BytesMut};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use turnout_workload::{
    Consumer, Publisher, Work,
    turnout::{DESTINATION, SOURCE},
};

const READ_BYTES: usize = 16 << 10;

/// A connection that makes the same request again and again, with different bodies.
pub struct Call {
    socket: TcpStream,
    head: String,
    input: BytesMut,
}

impl Call {
    /// `request` is a method and a path.
    pub async fn connect(address: SocketAddr, request: &str, token: &str) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let head = format!(
            "{request} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\nContent-Length: "
        );
        Ok(Self { socket, head, input: BytesMut::new() })
    }

    /// Gives the answer's body. Anything but 200 or 202 is an error.
    pub async fn send(&mut self, body: &[u8]) -> Result<BytesMut> {
        let length = body.len().to_string();
        self.socket.write_all(&[self.head.as_bytes(), length.as_bytes(), b"\r\n\r\n", body].concat()).await?;
        loop {
            self.input.reserve(READ_BYTES);
            ensure!(self.socket.read_buf(&mut self.input).await? > 0, "the server closed the connection");
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut answer = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(start) = answer.parse(&self.input)? else { continue };
            let length =
                answer.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
            let length: usize = str::from_utf8(length.context("an answer has no length")?.value)?.parse()?;
            let status = answer.code.unwrap_or_default();
            if self.input.len() - start >= length {
                let body = self.input.split_to(start + length).split_off(start);
                ensure!(
                    matches!(status, 200 | 202),
                    "status {status}: {:.300}",
                    String::from_utf8_lossy(&body)
                );
                return Ok(body);
            }
        }
    }
}

pub async fn get(address: SocketAddr, path: &str) -> Result<BytesMut> {
    Call::connect(address, &format!("GET {path}"), "").await?.send(b"").await
}

#[derive(Clone, Copy)]
pub enum Form {
    Single,
    Batch,
}

/// One request at a time.
pub struct Sender(Call, Form);

pub async fn senders(address: SocketAddr, token: &str, form: Form, connections: u32) -> Result<Vec<Sender>> {
    let request = match form {
        Form::Single => format!("POST /v1/publish/{SOURCE}"),
        Form::Batch => format!("POST /v1/batch/{SOURCE}"),
    };
    let mut senders = Vec::new();
    for _ in 0..connections {
        senders.push(Sender(Call::connect(address, &request, token).await?, form));
    }
    Ok(senders)
}

impl Publisher for Sender {
    async fn publish(&mut self, bodies: Vec<Bytes>) -> Result<impl Future<Output = Result<()>> + use<>> {
        match self.1 {
            Form::Single => {
                for body in bodies {
                    self.0.send(&body).await?;
                }
            }
            Form::Batch => {
                let messages = bodies
                    .iter()
                    .map(|body| [r#"{"bodyBase64":""#, &BASE64_STANDARD.encode(body), r#""}"#].concat());
                let messages = messages.collect::<Vec<_>>().join(",");
                self.0.send(format!(r#"{{"messages":[{messages}]}}"#).as_bytes()).await?;
            }
        }
        Ok(async { Ok(()) })
    }
}

/// Acknowledges one answer's messages while it asks for the next.
pub struct Receiver {
    receive: Call,
    ack: Call,
    unsent_ack: Option<String>,
}

#[derive(Deserialize)]
struct Received<'a> {
    #[serde(borrow)]
    messages: Vec<Message<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message<'a> {
    receipt: &'a str,
    #[serde(default, borrow)]
    body: Cow<'a, str>,
    body_base64: Option<&'a str>,
}

impl Receiver {
    pub async fn connect(address: SocketAddr, token: &str, work: Work) -> Result<Self> {
        let request = format!("POST /v1/receive/{DESTINATION}?max={}&wait=1m", work.prefetch());
        let receive = Call::connect(address, &request, token).await?;
        Ok(Self { receive, ack: Call::connect(address, "POST /v1/ack", token).await?, unsent_ack: None })
    }
}

async fn acknowledge(ack: &mut Call, receipts: Option<String>) -> Result<()> {
    if let Some(receipts) = receipts {
        ack.send(receipts.as_bytes()).await?;
    }
    Ok(())
}

impl Consumer for Receiver {
    async fn consume(&mut self, mut inspect: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
        let (answer, ()) =
            tokio::try_join!(self.receive.send(b""), acknowledge(&mut self.ack, self.unsent_ack.take()))?;
        let Received { messages } = serde_json::from_slice(&answer)?;
        ensure!(!messages.is_empty(), "no message came within the wait");
        for message in &messages {
            match message.body_base64 {
                Some(encoded) => inspect(&BASE64_STANDARD.decode(encoded)?)?,
                None => inspect(message.body.as_bytes())?,
            }
        }
        let receipts: Vec<_> = messages.iter().map(|message| message.receipt).collect();
        self.unsent_ack = Some(json!({"receipts": receipts}).to_string());
        Ok(())
    }

    async fn finish(mut self) -> Result<()> {
        acknowledge(&mut self.ack, self.unsent_ack).await
    }
}
