//! An MQTT 3.1.1 publisher and subscriber at QoS 1. They pipeline, and write many packets at a time.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use mqtt_proto::{
    Pid, QoS, QosPid, TopicName,
    v3::{Connect, ConnectReturnCode, Packet, Publish, Subscribe},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};
use turnout_workload::{Consumer, Publisher};

use super::Acknowledgements;

const READ_BYTES: usize = 64 << 10;

struct Reader(OwnedReadHalf, BytesMut);

impl Reader {
    /// One packet or more.
    async fn packets(&mut self) -> Result<Vec<Packet>> {
        let (Self(socket, input), mut packets) = (self, Vec::new());
        while packets.is_empty() {
            input.reserve(READ_BYTES);
            ensure!(socket.read_buf(input).await? > 0, "the broker closed the connection");
            while let Some(packet) = Packet::decode(input)? {
                input.advance(packet.encode_len()?);
                packets.push(packet);
            }
        }
        Ok(packets)
    }
}

async fn send(writer: &mut OwnedWriteHalf, packets: impl IntoIterator<Item = Packet>) -> Result<()> {
    let mut output = Vec::new();
    for packet in packets {
        output.extend_from_slice(packet.encode()?.as_ref());
    }
    Ok(writer.write_all(&output).await?)
}

async fn connect(address: SocketAddr, name: &str) -> Result<(Reader, OwnedWriteHalf)> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let (reader, mut writer) = socket.into_split();
    let mut reader = Reader(reader, BytesMut::new());
    send(&mut writer, [Connect::new(name.into(), 600).into()]).await?;
    match &reader.packets().await?[..] {
        [Packet::Connack(answer)] if answer.code == ConnectReturnCode::Accepted => Ok((reader, writer)),
        other => bail!("the broker answered {other:?}"),
    }
}

pub struct Sender {
    writer: OwnedWriteHalf,
    topic: TopicName,
    pid: Pid,
    acknowledgements: Acknowledgements,
}

impl Sender {
    pub async fn connect(address: SocketAddr, topic: &str) -> Result<Self> {
        let (mut reader, writer) = connect(address, "publisher").await?;
        let acknowledgements = Acknowledgements::new(async move |counter| {
            loop {
                let count = reader
                    .packets()
                    .await?
                    .iter()
                    .filter(|packet| matches!(packet, Packet::Puback(_)))
                    .count();
                counter.send_modify(|counted| *counted += count);
            }
        });
        Ok(Self { writer, topic: topic.try_into()?, pid: Pid::default(), acknowledgements })
    }
}

impl Publisher for Sender {
    async fn publish(&mut self, bodies: Vec<Bytes>) -> Result<impl Future<Output = Result<()>> + use<>> {
        let acknowledged = self.acknowledgements.expect(bodies.len());
        let packets = bodies.into_iter().map(|body| {
            self.pid += 1;
            Publish::new(QosPid::Level1(self.pid), self.topic.clone(), body).into()
        });
        send(&mut self.writer, packets).await?;
        Ok(acknowledged)
    }
}

pub struct Receiver(Reader, OwnedWriteHalf);

impl Receiver {
    pub async fn connect(address: SocketAddr, topic: &str) -> Result<Self> {
        let (mut reader, mut writer) = connect(address, "subscriber").await?;
        send(&mut writer, [Subscribe::new(Pid::default(), vec![(topic.try_into()?, QoS::Level1)]).into()])
            .await?;
        ensure!(matches!(reader.packets().await?[..], [Packet::Suback(_)]), "the broker did not subscribe");
        Ok(Self(reader, writer))
    }
}

impl Consumer for Receiver {
    async fn consume(&mut self, mut inspect: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
        let mut acknowledgements = Vec::new();
        for packet in self.0.packets().await? {
            let Packet::Publish(message) = packet else { bail!("the broker sent {packet:?}") };
            inspect(&message.payload)?;
            acknowledgements.push(Packet::Puback(message.qos_pid.pid().context("a message came at QoS 0")?));
        }
        send(&mut self.1, acknowledgements).await
    }

    /// The protocol does not confirm an acknowledgement.
    async fn finish(self) -> Result<()> {
        Ok(())
    }
}
