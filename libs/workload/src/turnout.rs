//! The workload's two ends on a Turnout switch, each on a connection of its own.

use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use turnout_client::{
    Client, Flow, Options, Subscription,
    wire::{Address, Code, Credit, Message, Outcome},
};

use crate::{Consumer, Publisher, Work};

pub const SOURCE: &str = "app:bench-in";
pub const DESTINATION: &str = "app:bench-out";

const LEASE: Duration = Duration::from_secs(60);
const PREFETCH_BYTES: u64 = 64 << 20;

pub struct Sender {
    client: Client,
    source: Address,
    /// Makes the message for a body.
    pub envelope: fn(Bytes) -> Message,
}

pub struct Receiver {
    client: Client,
    subscription: Subscription,
}

pub async fn connect(options: Options, work: Work) -> Result<(Sender, Receiver)> {
    Ok((
        Sender::connect(options.clone(), SOURCE).await?,
        Receiver::connect(options, DESTINATION, work).await?,
    ))
}

impl Sender {
    pub async fn connect(options: Options, source: &str) -> Result<Self> {
        // The workload's own window is the one that counts.
        let client = Client::connect(Options { window: u32::MAX, ..options }).await?;
        Ok(Self { client, source: source.parse()?, envelope: Message::new })
    }
}

impl Receiver {
    pub async fn connect(options: Options, destination: &str, work: Work) -> Result<Self> {
        let client = Client::connect(options).await?;
        let flow = Flow::Prefetch(Credit { messages: work.prefetch(), bytes: PREFETCH_BYTES });
        Ok(Self { subscription: client.subscribe(destination.parse()?, LEASE, flow).await?, client })
    }
}

impl Publisher for Sender {
    async fn publish(&mut self, bodies: Vec<Bytes>) -> Result<impl Future<Output = Result<()>> + use<>> {
        let outcomes =
            self.client.publish_all(&self.source, bodies.into_iter().map(self.envelope).collect()).await?;
        Ok(async { outcomes.await?.iter().try_for_each(accepted) })
    }
}

fn accepted(outcome: &Outcome) -> Result<()> {
    match outcome {
        Outcome::Accepted { refused, .. } => match refused.first() {
            None => Ok(()),
            Some(refusal) => bail!("{} refused a message: {}", refusal.destination, refusal.code),
        },
        Outcome::Duplicate { .. } => bail!("the switch took a new message for a duplicate"),
        Outcome::Refused(fault) if fault.code == Code::NoRoute => {
            bail!(
                "{fault}; the benchmark needs a Route from {SOURCE} to {DESTINATION}, as in examples/bench.yaml"
            )
        }
        Outcome::Refused(fault) => bail!("the switch refused a message: {fault}"),
    }
}

impl Consumer for Receiver {
    async fn consume(&mut self, mut inspect: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
        let batch = self.subscription.next().await?;
        batch.deliveries.iter().try_for_each(|delivery| inspect(&delivery.message.body))?;
        batch.ack();
        Ok(())
    }

    async fn finish(self) -> Result<()> {
        Ok(self.client.close().await?)
    }
}
