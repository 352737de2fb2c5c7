//! NATS JetStream with the file store and its default sync, set up for speed: pipelined publishes,
//! overlapping pulls, one acknowledgement for many messages, and nothing deleted during the run.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, anyhow};
use async_nats::{
    ConnectOptions, Subject,
    jetstream::{
        self, ContextBuilder,
        consumer::{AckPolicy, pull},
        stream::{self, StorageType},
    },
};
use bytes::Bytes;
use futures_util::{StreamExt, stream::ReadyChunks};
use turnout_workload::{Consumer, Publisher, Work};

use crate::process::{Sample, Server, free_address};

const NAME: &str = "bench";

pub async fn measure(program: &Path, directory: &Path, work: Work) -> Result<Sample> {
    let address = free_address()?;
    let mut command = Command::new(program);
    command.args(["--jetstream", "--addr", "127.0.0.1", "--port", &address.port().to_string()]);
    let mut server = Server::start(command.arg("--store_dir").arg(directory), directory)?;
    let window = work.window as usize;
    let connect = async || {
        let client =
            ConnectOptions::new().client_capacity(window.max(2048)).connect(address.to_string()).await?;
        Ok(ContextBuilder::new().max_ack_inflight(window).build(client))
    };
    let (publishing, consuming) = (server.ready(connect).await?, connect().await?);

    let stream = stream::Config {
        name: NAME.into(),
        subjects: vec![NAME.into()],
        storage: StorageType::File,
        ..Default::default()
    };
    let consumer = pull::Config {
        durable_name: Some(NAME.into()),
        ack_policy: AckPolicy::All,
        max_ack_pending: -1,
        ..Default::default()
    };
    let consumer = consuming.create_stream(stream).await?.create_consumer(consumer).await?;
    let messages = consumer.stream().max_messages_per_batch(work.prefetch() as usize).messages().await?;
    let receiver = Receiver { messages: messages.ready_chunks(window), last: None };
    server.measure(work, Sender(publishing), receiver).await
}

struct Sender(jetstream::Context);

impl Publisher for Sender {
    async fn publish(&mut self, bodies: Vec<Bytes>) -> Result<impl Future<Output = Result<()>> + use<>> {
        let mut acknowledgements = Vec::with_capacity(bodies.len());
        for body in bodies {
            acknowledgements.push(self.0.publish(Subject::from_static(NAME), body).await?);
        }
        Ok(async {
            for acknowledgement in acknowledgements {
                acknowledgement.await?;
            }
            Ok(())
        })
    }
}

struct Receiver {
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
