//! Two routers on EDRI's wire version 2. They pipeline, and write many frames at a time.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, Bytes};
use futures_util::FutureExt;
use tokio::{net::TcpStream, sync::Semaphore};
use turnout_client::{
    net::{self, Connection, FrameReader, FrameWriter},
    wire::{
        Uuid,
        frame::{Frame, FrameType, Version},
    },
};
use turnout_workload::{Consumer, Group, Publisher};

use super::Acknowledgements;

/// Half of what a Turnout mailbox holds by default.
const MAX_UNDELIVERED: usize = 50_000;
const MAX_FRAMES_AT_ONCE: usize = 1000;

pub struct Sender {
    writer: FrameWriter,
    target: Uuid,
    acknowledgements: Acknowledgements,
    mailbox_room: Arc<Semaphore>,
}

pub struct Receiver {
    connection: Connection,
    mailbox_room: Arc<Semaphore>,
}

pub async fn connect(address: SocketAddr, key: &str) -> Result<Group<Sender, Receiver>> {
    let dial = async |router| {
        anyhow::Ok(
            net::dial(TcpStream::connect(address).await?, Version::Edri2, None, key.as_bytes(), router)
                .await?,
        )
    };
    let (target, mailbox_room) = (random_id(), Arc::new(Semaphore::new(MAX_UNDELIVERED)));
    let mut connection = dial(target).await?;
    // An event for a router that the switch has not yet registered is lost. Its demands show that it has.
    connection.writer.queue_with(FrameType::Demands, Uuid::nil(), |out| out.put_slice(b"demands"));
    connection.writer.flush().await?;
    let Connection { mut reader, mut writer } = dial(random_id()).await?;
    acknowledge(&mut writer, &reader.frame().await?)?;
    let acknowledgements = Acknowledgements::new(async move |counter| {
        loop {
            let count =
                frames(&mut reader).await?.iter().filter(|frame| frame.kind == FrameType::Ack).count();
            counter.send_modify(|counted| *counted += count);
        }
    });
    let sender = Sender { writer, target, acknowledgements, mailbox_room: mailbox_room.clone() };
    Ok(Group::pair(sender, Receiver { connection, mailbox_room }))
}

fn random_id() -> Uuid {
    Uuid::from_u128(rand::random())
}

/// One frame, and those that have come with it.
async fn frames(reader: &mut FrameReader) -> Result<Vec<Frame>> {
    let mut frames = vec![reader.frame().await?];
    while frames.len() < MAX_FRAMES_AT_ONCE
        && let Some(frame) = reader.frame().now_or_never()
    {
        frames.push(frame?);
    }
    Ok(frames)
}

/// Gives the event's body.
fn acknowledge<'a>(writer: &mut FrameWriter, frame: &'a Frame) -> Result<&'a [u8]> {
    ensure!(frame.kind == FrameType::Event, "a {:?} frame came in place of an event", frame.kind);
    let (id, body) = frame.payload.split_first_chunk().context("an event has no delivery id")?;
    writer.queue_with(FrameType::Ack, Uuid::from_bytes(*id), |_| {});
    Ok(body)
}

impl Publisher for Sender {
    async fn publish(&mut self, bodies: Vec<Bytes>) -> Result<impl Future<Output = Result<()>> + use<>> {
        self.mailbox_room.acquire_many(bodies.len() as u32).await?.forget();
        for body in &bodies {
            self.writer.queue_with(FrameType::Event, self.target, |out| {
                out.put_slice(random_id().as_bytes());
                out.put_slice(body);
            });
        }
        self.writer.flush().await?;
        Ok(self.acknowledgements.expect(bodies.len()))
    }
}

impl Consumer for Receiver {
    async fn consume(&mut self, mut inspect: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
        let Connection { reader, writer } = &mut self.connection;
        let frames = frames(reader).await?;
        frames.iter().try_for_each(|frame| inspect(acknowledge(writer, frame)?))?;
        self.mailbox_room.add_permits(frames.len());
        Ok(writer.flush().await?)
    }

    /// The protocol does not confirm an acknowledgement.
    async fn finish(self) -> Result<()> {
        Ok(())
    }
}
