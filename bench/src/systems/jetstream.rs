//! NATS JetStream with the file store, set up for speed: a stream for each publisher, pipelined
//! publishes, overlapping pulls, one acknowledgement for many messages, and nothing deleted during the run.

use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow};
use async_nats::{
    ConnectOptions, Subject,
    jetstream::{
        self, ContextBuilder,
        consumer::{AckPolicy, pull},
        message::PublishMessage,
        stream::{self, StorageType},
    },
};
use bytes::Bytes;
use futures_util::{StreamExt, stream::ReadyChunks};
use turnout_workload::{Consumer, Group, Publisher, Work};

use super::{Shape, id_of};
use crate::{
    process::{Server, command, free_address, output},
    sample::{Sample, flow},
    site::{Programs, Site},
};

pub const CANNOT_SYNC: &str =
    "This nats-server cannot fsync before it acknowledges: `sync_interval: always` came with 2.10.";

pub async fn can_sync_always(programs: &Programs) -> Result<bool> {
    let version = output(&programs.nats_server, &["--version"]).await?;
    let numbers: Vec<u32> = version.trim().split(['v', '.']).filter_map(|part| part.parse().ok()).collect();
    Ok(numbers >= vec![2, 10])
}

/// `settings` go in the server's `jetstream` block.
pub async fn measure(site: &Site, work: Work, shape: Shape, settings: &str) -> Result<Sample> {
    let (address, mut command) = (free_address()?, command(&site.programs.nats_server));
    let config =
        format!("listen: {address}\njetstream {{\nstore_dir: {:?}\n{settings}\n}}\n", site.path("nats"));
    command.arg("--config").arg(site.write("nats.conf", config)?);
    let mut server = Server::start(site, "nats", command)?;
    server.ready(async || connect(address, work).await).await?;
    flow(&server, None, work, groups(address, work, shape, 1).await?).await
}

/// Makes the streams, and connects their publishers and consumers.
pub async fn groups(
    address: SocketAddr,
    work: Work,
    shape: Shape,
    replicas: usize,
) -> Result<Vec<Group<Sender, Receiver>>> {
    let mut groups = Vec::new();
    for group in 0..shape.groups {
        let (name, context) = (format!("bench-{group}"), connect(address, work).await?);
        let stream = stream::Config {
            name: name.clone(),
            storage: StorageType::File,
            num_replicas: replicas,
            ..Default::default()
        };
        context.create_stream(stream).await?;
        let mut consumers = Vec::new();
        for consumer in 0..shape.fan_out {
            let config = pull::Config {
                durable_name: Some(format!("consumer-{consumer}")),
                ack_policy: AckPolicy::All,
                max_ack_pending: -1,
                ..Default::default()
            };
            let consumer = connect(address, work).await?.create_consumer_on_stream(config, &name).await?;
            let messages =
                consumer.stream().max_messages_per_batch(work.prefetch() as usize).messages().await?;
            consumers.push(Receiver { messages: messages.ready_chunks(work.window as usize), last: None });
        }
        let sender = Sender { context, subject: name.into(), has_ids: shape.has_ids };
        groups.push(Group { publishers: vec![sender], consumers });
    }
    Ok(groups)
}

async fn connect(address: SocketAddr, work: Work) -> Result<jetstream::Context> {
    let window = work.window as usize;
    let client = ConnectOptions::new().client_capacity(window.max(2048)).connect(address.to_string()).await?;
    Ok(ContextBuilder::new()
        .max_ack_inflight(window)
        .timeout(std::time::Duration::from_secs(60))
        .build(client))
}

pub struct Sender {
    context: jetstream::Context,
    subject: Subject,
    has_ids: bool,
}

impl Publisher for Sender {
    async fn publish(&mut self, bodies: Vec<Bytes>) -> Result<impl Future<Output = Result<()>> + use<>> {
        let mut acknowledgements = Vec::with_capacity(bodies.len());
        for body in bodies {
            let mut message = PublishMessage::build();
            if self.has_ids {
                message = message.message_id(id_of(&body));
            }
            acknowledgements
                .push(self.context.send_publish(self.subject.clone(), message.payload(body)).await?);
        }
        Ok(async {
            for acknowledgement in acknowledgements {
                acknowledgement.await?;
            }
            Ok(())
        })
    }
}

pub struct Receiver {
    messages: ReadyChunks<pull::Stream>,
    last: Option<jetstream::Message>,
}

impl Consumer for Receiver {
    async fn consume(&mut self, mut inspect: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
        for message in self.messages.next().await.context("the consumer ended")? {
            inspect(&self.last.insert(message?).payload)?;
        }
        self.last.as_ref().context("an empty batch")?.ack().await.map_err(|error| anyhow!(error))
    }

    async fn finish(self) -> Result<()> {
        self.last.context("nothing arrived")?.double_ack().await.map_err(|error| anyhow!(error))
    }
}
