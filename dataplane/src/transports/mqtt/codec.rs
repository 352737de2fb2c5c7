//! Bytes to packets and back. The rest of the transport sees only MQTT 5, of which 3.1.1 is a subset.

use std::{fmt::Debug, sync::Arc};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::{Buf, BytesMut};
use mqtt_proto::{
    Pid, VarBytes, v3,
    v5::{self, ConnectReasonCode, Packet, SubscribeReasonCode},
};
use turnout_model::MqttVersion;
use turnout_wire::{Code, Fault};

/// For a packet's properties, and for any packet but a PUBLISH.
const MAX_CONTROL_BYTES: usize = 256 * 1024;
const PUBLISH: u8 = 3;
const QOS_BITS: u8 = 0b110;

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one, and none is stored")]
pub enum Incoming {
    Packet(Packet),
    /// A PUBLISH that was skipped. It must be acknowledged, or the broker would send it for ever.
    Unreadable(Option<Pid>, Fault),
}

/// A reason code, with the broker's own words on one line.
pub fn reason(code: impl Debug, words: &Option<Arc<str>>) -> String {
    match words {
        Some(words) => format!("{code:?} ({:.300})", words.replace(char::is_control, " ")),
        None => format!("{code:?}"),
    }
}

pub fn encode(version: MqttVersion, packet: Packet) -> anyhow::Result<VarBytes> {
    Ok(match version {
        MqttVersion::V5 => packet.encode()?,
        MqttVersion::V311 => to_v3(packet)?.encode()?,
    })
}

pub struct Decoder {
    version: MqttVersion,
    /// What is still to come of a packet that is being skipped.
    skipping: usize,
}

impl Decoder {
    pub fn new(version: MqttVersion) -> Self {
        Self { version, skipping: 0 }
    }

    /// Takes the first packet out of `input`, once enough of it is there.
    pub fn next(&mut self, input: &mut BytesMut, max_body: usize) -> anyhow::Result<Option<Incoming>> {
        let skipped = self.skipping.min(input.len());
        input.advance(skipped);
        self.skipping -= skipped;
        let Some((&first, mut rest)) = input.split_first() else { return Ok(None) };
        let Some(length) = variable_length(&mut rest)? else { return Ok(None) };
        let (total, content) = (input.len() - rest.len() + length, &rest[..length.min(rest.len())]);
        let is_complete = content.len() == length;

        let incoming = if first >> 4 == PUBLISH {
            let Some((pid, properties)) = self.publish_head(first, content)? else {
                ensure!(!is_complete, "the broker sent a malformed PUBLISH");
                return Ok(None);
            };
            let unreadable = |code, cause: &str| Incoming::Unreadable(pid, Fault::new(code, cause));
            if properties > MAX_CONTROL_BYTES || length > max_body.saturating_add(MAX_CONTROL_BYTES) {
                unreadable(Code::PayloadTooLarge, &format!("a packet of {length} bytes is over the limit"))
            } else if is_complete {
                let malformed = |_| unreadable(Code::BadRequest, "the packet is not valid MQTT");
                self.decode(&input[..total]).map_or_else(malformed, Incoming::Packet)
            } else {
                return Ok(None);
            }
        } else {
            ensure!(length <= MAX_CONTROL_BYTES, "the broker sent a packet of {length} bytes");
            if !is_complete {
                return Ok(None);
            }
            Incoming::Packet(self.decode(&input[..total]).context("the broker sent a malformed packet")?)
        };
        self.skipping = total;
        Ok(Some(incoming))
    }

    /// A PUBLISH's packet id and the length of its properties, which come before all that may be large.
    fn publish_head(&self, first: u8, mut content: &[u8]) -> anyhow::Result<Option<(Option<Pid>, usize)>> {
        let after_topic = content.try_get_u16().ok().and_then(|topic| content.get(usize::from(topic)..));
        let Some(mut rest) = after_topic else { return Ok(None) };
        let pid = match first & QOS_BITS {
            0 => None,
            _ if let Ok(pid) = rest.try_get_u16() => Some(Pid::try_from(pid)?),
            _ => return Ok(None),
        };
        let properties = if self.version == MqttVersion::V5 { variable_length(&mut rest)? } else { Some(0) };
        Ok(properties.map(|properties| (pid, properties)))
    }

    fn decode(&self, packet: &[u8]) -> anyhow::Result<Packet> {
        let decoded = match self.version {
            // A broker that knows only 3.1.1 refuses version 5 in its own format.
            MqttVersion::V5 if packet == [0x20, 2, 0, 1] => bail!("it takes only version 3.1.1"),
            MqttVersion::V5 => Packet::decode(packet)?,
            MqttVersion::V311 => v3::Packet::decode(packet)?.map(from_v3).transpose()?,
        };
        decoded.context("it ends too soon")
    }
}

fn variable_length(bytes: &mut &[u8]) -> anyhow::Result<Option<usize>> {
    let mut length = 0;
    for shift in [0, 7, 14, 21] {
        let Ok(byte) = bytes.try_get_u8() else { return Ok(None) };
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(Some(length));
        }
    }
    bail!("the broker sent a malformed length")
}

fn to_v3(packet: Packet) -> anyhow::Result<v3::Packet> {
    Ok(match packet {
        Packet::Connect(v5::Connect { client_id, keep_alive, clean_start, username, password, .. }) => {
            let defaults = v3::Connect::new(client_id, keep_alive);
            v3::Connect { clean_session: clean_start, username, password, ..defaults }.into()
        }
        Packet::Publish(publish) => {
            v3::Publish::new(publish.qos_pid, publish.topic_name, publish.payload).into()
        }
        Packet::Puback(ack) => v3::Packet::Puback(ack.pid),
        Packet::Subscribe(v5::Subscribe { pid, topics, .. }) => {
            let topics = topics.into_iter().map(|(filter, options)| (filter, options.max_qos));
            v3::Subscribe::new(pid, topics.collect()).into()
        }
        Packet::Unsubscribe(request) => v3::Unsubscribe::new(request.pid, request.topics).into(),
        Packet::Pingreq => v3::Packet::Pingreq,
        Packet::Disconnect(_) => v3::Packet::Disconnect,
        other => bail!("a client sends no {:?}", other.get_type()),
    })
}

fn from_v3(packet: v3::Packet) -> anyhow::Result<Packet> {
    use v3::{ConnectReturnCode as Connected, SubscribeReturnCode as Subscribed};
    Ok(match packet {
        v3::Packet::Connack(v3::Connack { session_present, code }) => {
            let code = match code {
                Connected::Accepted => ConnectReasonCode::Success,
                Connected::UnacceptableProtocolVersion => ConnectReasonCode::UnsupportedProtocolVersion,
                Connected::IdentifierRejected => ConnectReasonCode::ClientIdentifierNotValid,
                Connected::ServerUnavailable => ConnectReasonCode::ServerUnavailable,
                Connected::BadUserNameOrPassword => ConnectReasonCode::BadUserNameOrPassword,
                Connected::NotAuthorized => ConnectReasonCode::NotAuthorized,
            };
            v5::Connack::new(session_present, code).into()
        }
        v3::Packet::Publish(v3::Publish { retain, qos_pid, topic_name, payload, .. }) => {
            v5::Publish { retain, ..v5::Publish::new(qos_pid, topic_name, payload) }.into()
        }
        v3::Packet::Puback(pid) => v5::Puback::new_success(pid).into(),
        v3::Packet::Suback(v3::Suback { pid, topics }) => {
            let codes = topics.into_iter().map(|code| match code {
                Subscribed::MaxLevel0 => SubscribeReasonCode::GrantedQoS0,
                Subscribed::MaxLevel1 => SubscribeReasonCode::GrantedQoS1,
                Subscribed::MaxLevel2 => SubscribeReasonCode::GrantedQoS2,
                Subscribed::Failure => SubscribeReasonCode::UnspecifiedError,
            });
            v5::Suback::new(pid, codes.collect()).into()
        }
        v3::Packet::Unsuback(pid) => v5::Unsuback::new(pid, Vec::new()).into(),
        v3::Packet::Pingresp => Packet::Pingresp,
        other => return Err(anyhow!("a broker sends no {:?}", other.get_type())),
    })
}

#[cfg(test)]
mod tests {
    use mqtt_proto::QosPid;
    use proptest::prelude::*;

    use super::*;

    const VERSIONS: [MqttVersion; 2] = [MqttVersion::V311, MqttVersion::V5];

    fn publish(pid: u16, body: Vec<u8>) -> v5::Publish {
        v5::Publish::new(QosPid::Level1(pid.try_into().unwrap()), "a/b".try_into().unwrap(), body.into())
    }

    /// A PUBLISH's packet id, and its body's length or its refusal.
    type Seen = (u16, Result<usize, Code>);

    /// What was read, and the most that was ever buffered.
    fn read(version: MqttVersion, packets: Vec<v5::Publish>, piece: usize) -> (Vec<Seen>, usize) {
        let encoded =
            packets.into_iter().map(|packet| encode(version, packet.into()).unwrap().as_ref().to_vec());
        let (mut decoder, mut input) = (Decoder::new(version), BytesMut::new());
        let (mut seen, mut buffered) = (Vec::new(), 0);
        for bytes in encoded.flatten().collect::<Vec<_>>().chunks(piece) {
            input.extend_from_slice(bytes);
            buffered = buffered.max(input.len());
            while let Some(incoming) = decoder.next(&mut input, 1000).unwrap() {
                seen.push(match incoming {
                    Incoming::Packet(Packet::Publish(got)) => {
                        (got.qos_pid.pid().unwrap().value(), Ok(got.payload.len()))
                    }
                    Incoming::Unreadable(pid, fault) => (pid.unwrap().value(), Err(fault.code)),
                    Incoming::Packet(other) => panic!("{other:?}"),
                });
            }
        }
        (seen, buffered)
    }

    #[test]
    fn an_oversized_publish_is_skipped_without_being_held() {
        for (version, piece) in VERSIONS.into_iter().zip([3, 500]) {
            let packets = vec![publish(1, vec![]), publish(2, vec![7; 300_000]), publish(3, vec![7; 200])];
            let (seen, buffered) = read(version, packets, piece);
            assert_eq!(seen, [(1, Ok(0)), (2, Err(Code::PayloadTooLarge)), (3, Ok(200))]);
            assert!(buffered <= 1000, "{buffered}");
        }
    }

    #[test]
    fn a_malformed_publish_does_not_end_the_connection() {
        let mut lying = publish(1, vec![0xff]);
        lying.properties.payload_is_utf8 = Some(true);
        let (seen, _) = read(MqttVersion::V5, vec![lying, publish(2, vec![0xff])], 100);
        assert_eq!(seen, [(1, Err(Code::BadRequest)), (2, Ok(1))]);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]
        #[test]
        fn no_bytes_panic_the_decoder(first: u8, content in prop::collection::vec(prop_oneof![0..44u8, any::<u8>()], 0..24)) {
            for version in VERSIONS {
                let mut input = BytesMut::from(&[&[first, content.len() as u8], &content[..]].concat()[..]);
                let outcome = Decoder::new(version).next(&mut input, 1000);
                prop_assert!(!matches!(outcome, Ok(None)), "a whole packet is read or refused");
            }
        }
    }
}
