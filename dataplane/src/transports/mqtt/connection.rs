//! One connection's bytes. It reads while it writes, so two busy ends cannot wait for each other.

use std::time::Duration;

use anyhow::ensure;
use bytes::BytesMut;
use mqtt_proto::v5::{Disconnect, Packet};
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf},
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use turnout_model::MqttVersion;

use super::codec::{self, Decoder, Incoming};
use crate::memory::time_to_send;

pub const KEEP_ALIVE_SECONDS: u16 = 30;
const READ_BYTES: usize = 64 * 1024;
/// Bounds how long a broker that sends but never reads can make our acknowledgements pile up.
const MAX_UNANSWERED_PINGS: u32 = 40;
const GOODBYE_TIME: Duration = Duration::from_secs(1);

type Stream = Either<TlsStream<TcpStream>, TcpStream>;

pub struct Connection {
    version: MqttVersion,
    reader: ReadHalf<Stream>,
    writer: WriteHalf<Stream>,
    decoder: Decoder,
    input: BytesMut,
    output: BytesMut,
    is_flushed: bool,
    last_heard: Instant,
    unanswered_pings: u32,
}

impl Connection {
    pub fn new(stream: Stream, version: MqttVersion) -> Self {
        let (reader, writer) = io::split(stream);
        let (input, output) = Default::default();
        let (decoder, last_heard) = (Decoder::new(version), Instant::now());
        Self {
            version,
            reader,
            writer,
            decoder,
            input,
            output,
            is_flushed: true,
            last_heard,
            unanswered_pings: 0,
        }
    }

    /// Queues a packet for [`Self::transfer`] to write.
    pub fn send(&mut self, packet: impl Into<Packet>) -> anyhow::Result<()> {
        let packet = packet.into();
        self.unanswered_pings += u32::from(matches!(packet, Packet::Pingreq));
        self.output.extend_from_slice(codec::encode(self.version, packet)?.as_ref());
        self.is_flushed = false;
        Ok(())
    }

    /// The next packet that has been read.
    pub fn received(&mut self, max_body: usize) -> anyhow::Result<Option<Incoming>> {
        let incoming = self.decoder.next(&mut self.input, max_body)?;
        if let Some(Incoming::Packet(Packet::Pingresp)) = incoming {
            self.unanswered_pings = self.unanswered_pings.saturating_sub(1);
        }
        Ok(incoming)
    }

    /// Writes what is queued, and returns once it has read something. It is cancel-safe.
    pub async fn transfer(&mut self, may_read: bool) -> anyhow::Result<()> {
        if self.input.is_empty() {
            // Gives back the room that a large packet took.
            self.input = BytesMut::new();
        }
        self.input.reserve(READ_BYTES);
        let Self { reader, writer, input, output, is_flushed, .. } = self;
        let writing = async {
            if !*is_flushed {
                writer.write_all_buf(output).await?;
                writer.flush().await?;
                (*output, *is_flushed) = (BytesMut::new(), true);
            }
            std::future::pending::<io::Result<usize>>().await
        };
        let read = tokio::select! {
            biased;
            failed = writing => failed,
            read = reader.read_buf(input), if may_read => read,
        };
        ensure!(read? > 0, "the broker closed the connection");
        self.last_heard = Instant::now();
        Ok(())
    }

    pub fn awaits_pong(&self) -> bool {
        self.unanswered_pings > 0
    }

    /// Fails if the broker has gone silent. It may need time for the `bytes_in_flight` ahead of our ping.
    pub fn check_alive(&self, bytes_in_flight: usize) -> anyhow::Result<()> {
        let patience = Duration::from_secs(KEEP_ALIVE_SECONDS.into()) + time_to_send(bytes_in_flight);
        let is_alive = self.last_heard.elapsed() < patience && self.unanswered_pings < MAX_UNANSWERED_PINGS;
        ensure!(is_alive, "the broker does not answer");
        Ok(())
    }

    /// Waits for the broker to close: a reset from our side could lose the last acknowledgements.
    pub async fn close(mut self) {
        let goodbye = async {
            self.send(Disconnect::new_normal())?;
            while self.transfer(true).await.is_ok() {
                self.input.clear();
            }
            anyhow::Ok(())
        };
        let _ = timeout(GOODBYE_TIME, goodbye).await;
    }
}
