//! Where the broker is, who we are to it, and the opening of a connection.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use mqtt_proto::{
    QoS,
    v5::{Connack, Connect, ConnectReasonCode, Packet},
};
use rustls::pki_types::ServerName;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use turnout_client::net::HANDSHAKE_TIMEOUT;
use turnout_model::{FarEnd, MqttLogin, MqttSpec, MqttVersion, Transport};
use turnout_wire::{Bytes, Text};

use super::{
    codec::{Incoming, reason},
    connection::{Connection, KEEP_ALIVE_SECONDS},
};
use crate::{engine::Engine, transports::trust};

/// How long an MQTT 5 broker keeps our session, and queues for it, while we are away.
const SESSION_EXPIRY: Duration = Duration::from_hours(7 * 24);
/// How many messages an MQTT 5 broker may send ahead of our acknowledgements, and so share one commit.
const RECEIVE_MAXIMUM: u16 = 1024;

pub struct Broker {
    /// The transport's.
    pub name: Text,
    pub version: MqttVersion,
    host: String,
    port: u16,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    client_id: Option<String>,
    username: Option<Arc<str>>,
    password: Option<Bytes>,
}

impl Broker {
    pub fn new(transport: &Transport, spec: &MqttSpec) -> anyhow::Result<Self> {
        let FarEnd { host, port } = spec.broker().context("its URL has no host")?;
        let MqttLogin { username, password, trust } = spec.login(&transport.secrets)?;
        let tls = match trust {
            Some(trust) => Some((Arc::new(trust::client_config(trust)?).into(), host.clone().try_into()?)),
            None => None,
        };
        Ok(Self {
            name: transport.name.clone(),
            version: spec.version,
            host,
            port,
            tls,
            client_id: spec.client_id.clone(),
            username: username.map(Into::into),
            password: password.map(Into::into),
        })
    }

    /// The default is made once and kept in the store. It has the 23 letters and digits that every
    /// broker must take.
    pub async fn client_id(&self, engine: &Engine) -> anyhow::Result<String> {
        if let Some(given) = &self.client_id {
            return Ok(given.clone());
        }
        let key = format!("mqtt/transport/{}/client-id", self.name);
        if let Some((_, kept)) = engine.state_under(key.clone()).await?.pop() {
            return Ok(String::from_utf8(kept)?);
        }
        let made = format!("turnout{:016x}", rand::random::<u64>());
        engine.set_state(key, Some(made.clone().into())).await?;
        Ok(made)
    }

    /// Where the store keeps one part of what we know about this client's session on this broker.
    pub fn state_key(&self, client_id: &str, part: &str) -> String {
        format!("mqtt/session/{}:{}/{}/{part}", self.host, self.port, hex::encode(client_id))
    }

    pub async fn connect(&self, client_id: &str) -> anyhow::Result<(Connection, Connack)> {
        let opened = timeout(HANDSHAKE_TIMEOUT, self.open(client_id)).await;
        let opened = opened.unwrap_or_else(|_| bail!("no answer within {HANDSHAKE_TIMEOUT:?}"));
        opened.with_context(|| format!("cannot connect to {}:{}", self.host, self.port))
    }

    async fn open(&self, client_id: &str) -> anyhow::Result<(Connection, Connack)> {
        let tcp = TcpStream::connect((self.host.as_str(), self.port)).await?;
        tcp.set_nodelay(true)?;
        let stream = match self.tls.clone() {
            Some((connector, name)) => Either::Left(connector.connect(name, tcp).await?),
            None => Either::Right(tcp),
        };
        let mut connection = Connection::new(stream, self.version);
        let mut connect = Connect::new(client_id.into(), KEEP_ALIVE_SECONDS);
        (connect.username, connect.password) = (self.username.clone(), self.password.clone());
        connect.clean_start = false;
        connect.properties.session_expiry_interval = Some(SESSION_EXPIRY.as_secs() as u32);
        // With a maximum packet size the broker would drop larger messages unseen; we count them instead.
        connect.properties.receive_max = Some(RECEIVE_MAXIMUM);
        connection.send(connect)?;
        let answer = loop {
            match connection.received(0)? {
                Some(Incoming::Packet(Packet::Connack(answer))) => break answer,
                Some(_) => bail!("its first packet is not a CONNACK"),
                None => connection.transfer(true).await?,
            }
        };
        let why = reason(answer.reason_code, &answer.properties.reason_string);
        ensure!(answer.reason_code == ConnectReasonCode::Success, "the broker refused: {why}");
        ensure!(answer.properties.max_qos != Some(QoS::Level0), "the broker does not support QoS 1");
        Ok((connection, answer))
    }
}
