//! The MQTT transport against a scripted 3.1.1 broker, for the moments that a real one passes too quickly.

use mqtt_proto::{
    Pid, QosPid,
    v3::{Connack, ConnectReturnCode, Packet, Publish},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::support::{Server, eventually, manifest, orders, soon};

struct Session {
    tcp: TcpStream,
    input: Vec<u8>,
    client_id: String,
}

impl Session {
    async fn accept(listener: &TcpListener, grant: u8) -> Self {
        let (mut session, pid) = Self::until_subscribe(listener).await;
        session.answer_subscribe(pid, grant).await;
        session
    }

    async fn until_subscribe(listener: &TcpListener) -> (Self, Pid) {
        let (tcp, _) = soon(listener.accept()).await.unwrap();
        let mut session = Self { tcp, input: Vec::new(), client_id: String::new() };
        let Packet::Connect(connect) = session.packet().await else { panic!("no CONNECT") };
        assert!(!connect.clean_session);
        session.client_id = connect.client_id.to_string();
        session.send(Connack::new(true, ConnectReturnCode::Accepted)).await;
        let pid = session.expect_subscribe().await;
        (session, pid)
    }

    async fn expect_subscribe(&mut self) -> Pid {
        let Packet::Subscribe(subscribe) = self.packet_but_ping().await else { panic!("no SUBSCRIBE") };
        subscribe.pid
    }

    /// By hand, since the library encodes a refusal wrongly.
    async fn answer_subscribe(&mut self, pid: Pid, grant: u8) {
        let [high, low] = pid.value().to_be_bytes();
        self.tcp.write_all(&[0x90, 3, high, low, grant]).await.unwrap();
    }

    async fn granting(listener: &TcpListener) -> Self {
        Self::accept(listener, 1).await
    }

    async fn send(&mut self, packet: impl Into<Packet>) {
        self.tcp.write_all(packet.into().encode().unwrap().as_ref()).await.unwrap();
    }

    async fn packet(&mut self) -> Packet {
        loop {
            if let Some(packet) = Packet::decode(&self.input).unwrap() {
                self.input.drain(..packet.encode_len().unwrap());
                return packet;
            }
            assert_ne!(soon(self.tcp.read_buf(&mut self.input)).await.unwrap(), 0, "the switch hung up");
        }
    }

    /// Leaves pings unanswered.
    async fn packet_but_ping(&mut self) -> Packet {
        loop {
            match self.packet().await {
                Packet::Pingreq => {}
                packet => return packet,
            }
        }
    }

    async fn expect_publish(&mut self, body: &str) -> Pid {
        let Packet::Publish(publish) = self.packet_but_ping().await else { panic!("no PUBLISH") };
        assert_eq!(publish.payload, body);
        publish.qos_pid.pid().unwrap()
    }

    /// Returns once the switch has acknowledged it.
    async fn say(&mut self, body: &'static str) {
        let pid = Pid::default();
        self.send(Publish::new(QosPid::Level1(pid), "room".try_into().unwrap(), body.into())).await;
        assert_eq!(self.packet_but_ping().await, Packet::Puback(pid));
    }
}

fn manifests(listener: &TcpListener) -> String {
    let mqtt = format!("{{url: 'mqtt://{}', version: 3.1.1}}", listener.local_addr().unwrap());
    let members = "['app:desk', 'mqtt:room']";
    let route = format!("sources: {members}, destinations: {members}, retry: {{maxAttempts: 1}}");
    manifest("Switch", "default", &format!("transports: [{{name: mqtt, mqtt: {mqtt}}}]"))
        + &manifest("Route", "room", &route)
}

async fn start() -> (Server, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (Server::start(&manifests(&listener)).await, listener)
}

async fn taken_in(server: &Server) -> Vec<serde_json::Value> {
    server.receive("app:desk?max=100").await.iter().map(|message| message["body"].clone()).collect()
}

#[tokio::test]
async fn what_was_acknowledged_survives_a_crash_and_the_client_id_stays() {
    let (mut server, listener) = start().await;
    let mut session = Session::granting(&listener).await;
    session.say("hello").await;
    server.crash_and_restart().await;
    assert_eq!(taken_in(&server).await, ["hello"]);
    assert_eq!(Session::granting(&listener).await.client_id, session.client_id);
}

#[tokio::test]
async fn a_lost_connection_costs_an_attempt_only_for_the_message_that_loses_it_again() {
    let (server, listener) = start().await;
    server.publish_as_desk(&["fine", "poison", "also fine"]).await;
    let mut session = Session::granting(&listener).await;
    for body in ["fine", "poison", "also fine"] {
        session.expect_publish(body).await;
    }
    assert_eq!(server.metric("messages_egress_total").await, Some(0.0));
    drop(session);

    for (accepted, then) in [("fine", Some("poison")), ("also fine", None)] {
        let mut session = Session::granting(&listener).await;
        let pid = session.expect_publish(accepted).await;
        session.send(Packet::Puback(pid)).await;
        if let Some(body) = then {
            session.expect_publish(body).await;
        }
    }
    eventually("both", async || (server.metric("messages_egress_total").await == Some(2.0)).then_some(()))
        .await;
    assert_eq!(server.reports("dlq count").await["matched"], 1);
}

#[tokio::test]
async fn an_echo_stays_out_across_crashes_until_its_acknowledgement_is_confirmed() {
    let (mut server, listener) = start().await;
    let mut session = Session::granting(&listener).await;
    server.publish_as_desk(&["ours"]).await;
    let pid = session.expect_publish("ours").await;
    session.send(Packet::Puback(pid)).await;
    session.say("theirs").await;
    // First the echo comes only after a crash, and then again, as if its acknowledgement had been lost.
    for _ in 0..2 {
        server.crash_and_restart().await;
        session = Session::granting(&listener).await;
        session.say("ours").await;
    }
    assert_eq!(session.packet().await, Packet::Pingreq);
    session.send(Packet::Pingresp).await;
    session.say("marker").await;

    server.crash_and_restart().await;
    Session::granting(&listener).await.say("ours").await;
    assert_eq!(taken_in(&server).await, ["theirs", "marker", "ours"]);
}

#[tokio::test]
async fn an_echo_that_never_came_cancels_no_later_message() {
    let (server, listener) = start().await;
    let mut session = Session::granting(&listener).await;
    server.publish_as_desk(&["on"]).await;
    let pid = session.expect_publish("on").await;
    session.send(Packet::Puback(pid)).await;
    assert_eq!(session.packet().await, Packet::Pingreq);
    session.send(Packet::Pingresp).await;
    session.say("on").await;
    assert_eq!(taken_in(&server).await, ["on"]);
}

#[tokio::test]
async fn a_refused_subscription_is_reported_and_publishing_goes_on() {
    let (server, listener) = start().await;
    let mut session = Session::accept(&listener, 0x80).await;
    let report = eventually("the report", async || server.logged("transport down").pop()).await;
    assert!(report["cause"].as_str().unwrap().starts_with(r#"cannot subscribe to "room""#), "{report}");
    assert_eq!(server.metric(r#"transport_up{transport="mqtt"}"#).await, Some(0.0));
    server.publish_as_desk(&["hello"]).await;
    session.expect_publish("hello").await;
}

#[tokio::test]
async fn a_config_waits_for_the_suback_of_a_new_transport_or_route_but_not_for_ever() {
    let (server, listener) =
        (Server::start(&orders()).await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let times_it_gave_up = || server.logged("a transport is still taking up the new config").len();
    let mut all = manifests(&listener);
    let ((), (mut session, pid)) = tokio::join!(server.reload(&all), Session::until_subscribe(&listener));
    assert_eq!(times_it_gave_up(), 1);
    session.answer_subscribe(pid, 1).await;

    // Again if this machine was too busy to answer in time.
    eventually("a config that waited only for its SUBACK", async || {
        let before = times_it_gave_up();
        all += &from_topic(&format!("hall{before}"));
        tokio::join!(server.reload(&all), async {
            let pid = session.expect_subscribe().await;
            session.answer_subscribe(pid, 1).await;
        });
        (times_it_gave_up() == before).then_some(())
    })
    .await;

    let before = times_it_gave_up();
    server.reload(&(all + &from_topic("yard"))).await;
    assert_eq!(times_it_gave_up(), before + 1);
}

fn from_topic(topic: &str) -> String {
    manifest("Route", topic, &format!("sources: ['mqtt:{topic}'], destinations: ['app:desk']"))
}

impl Server {
    async fn publish_as_desk(&self, bodies: &[&'static str]) {
        for body in bodies {
            self.publish("app:desk", *body).await;
        }
    }
}
