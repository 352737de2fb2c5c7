//! `turnout send`

use std::{
    ffi::OsString,
    fs::File,
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use turnout_wire::{Address, Attachment, Bytes, Message, Outcome, Priority, Text, frame::MAX_PAYLOAD_BYTES};

use super::connect::Connect;

#[derive(Debug, clap::Args)]
pub struct Send {
    /// Your own address, such as app:shop. Routes choose the destinations
    address: Address,
    /// The body [default: all of standard input]
    body: Option<OsString>,
    /// What sort of message it is, for Routes and Policies to test
    #[arg(long)]
    kind: Option<String>,
    /// emergency, high, normal, bulk or background
    #[arg(long, default_value_t)]
    priority: Priority,
    /// Expire it sooner than its Route would, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
    /// Your own id for it. A second message with this id from this address is a duplicate
    #[arg(long, value_name = "ID")]
    idempotency_key: Option<String>,
    /// Who wrote it
    #[arg(long, value_name = "NAME")]
    sender: Option<String>,
    /// The body's media type
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// Add a header (repeatable)
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = header)]
    headers: Vec<(Text, Text)>,
    /// Attach a file (repeatable)
    #[arg(long = "attach", value_name = "FILE")]
    attachments: Vec<PathBuf>,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

pub(super) fn header(text: &str) -> Result<(Text, Text)> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).context("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

fn read_all(source: impl Read) -> Result<Bytes> {
    let mut data = Vec::new();
    source.take(MAX_PAYLOAD_BYTES as u64).read_to_end(&mut data)?;
    ensure!(data.len() < MAX_PAYLOAD_BYTES, "it is larger than any switch accepts");
    Ok(data.into())
}

fn attachment(path: &Path) -> Result<Attachment> {
    Ok(Attachment {
        filename: path.file_name().unwrap_or_default().to_string_lossy().as_ref().into(),
        mime: mime_guess::from_path(path).first_or_octet_stream().as_ref().into(),
        data: read_all(File::open(path)?)?,
    })
}

impl Send {
    pub async fn run(self) -> Result<()> {
        let message = self.message()?;
        let client = self.connect.client().await?;
        let outcome = client.publish(&self.address, message).await?.await;
        let outcome = outcome.context("the message may or may not have been accepted")?;
        client.close().await?;
        self.report(outcome)
    }

    fn message(&self) -> Result<Message> {
        let text = |text: &Option<String>| Text::from(text.as_deref().unwrap_or_default());
        let attach =
            |path: &PathBuf| attachment(path).with_context(|| format!("cannot attach {}", path.display()));
        Ok(Message {
            key: text(&self.idempotency_key),
            kind: text(&self.kind),
            sender: text(&self.sender),
            content_type: text(&self.content_type),
            priority: self.priority,
            ttl: self.ttl,
            headers: self.headers.clone(),
            attachments: self.attachments.iter().map(attach).collect::<Result<_>>()?,
            ..Message::new(self.body()?)
        })
    }

    fn body(&self) -> Result<Bytes> {
        if let Some(body) = &self.body {
            return Ok(body.clone().into_encoded_bytes().into());
        }
        if io::stdin().is_terminal() {
            eprintln!("Type the body, and end it with Ctrl-D.");
        }
        read_all(io::stdin()).context("cannot read the body from standard input")
    }

    fn report(&self, outcome: Outcome) -> Result<()> {
        let (id, deliveries, refused, duplicate) = match outcome {
            Outcome::Accepted { id, deliveries, refused } => (id, deliveries, refused, false),
            Outcome::Duplicate { id } => (id, 0, Vec::new(), true),
            Outcome::Refused(fault) => return Err(turnout_client::Error::Refused(fault).into()),
        };
        for refusal in &refused {
            eprintln!(
                "warning: {} will not get it by Route {}: {}",
                refusal.destination, refusal.route, refusal.code
            );
        }
        let line = match (duplicate, deliveries) {
            _ if self.json => serde_json::json!({"id": id, "deliveries": deliveries, "duplicate": duplicate, "refused": refused}).to_string(),
            (true, _) => format!("duplicate of {id}"),
            (_, 1) => format!("accepted {id}: 1 delivery"),
            _ => format!("accepted {id}: {deliveries} deliveries"),
        };
        Ok(writeln!(io::stdout(), "{line}")?)
    }
}
