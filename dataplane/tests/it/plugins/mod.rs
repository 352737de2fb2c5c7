//! Hosting RelayFabric plugins. Here the test plays the plugin; `tests/interop` has the real SDK.

mod connections;
mod receiving;
mod sending;
mod supervision;

use std::{path::Path, time::Duration};

use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};
use turnout_wire::plugin::{Capabilities, DeliveryResult, Frame, Hello, HelloAck, Inbound, Outbound};

use crate::support::{Server, eventually, manifest};

const UP: &str = "plugin_up{plugin=\"radio\"}";
const STRAYS: &str = "plugin_stray_results_total{plugin=\"radio\"}";

/// The plugins `radio`, with these settings, and `chat`. `app:desk` sends to `radio:valley`, and gets all
/// that `radio` receives.
fn radio(plugin: &str) -> String {
    radio_with(plugin, "", "")
}

fn radio_with(plugin: &str, route: &str, switch: &str) -> String {
    let transports = format!("[{{name: radio, plugin: {{{plugin}}}}}, {{name: chat, plugin: {{}}}}]");
    manifest("Switch", "default", &format!("transports: {transports}, {switch}"))
        + &manifest(
            "Route",
            "out",
            &format!("sources: ['app:desk'], destinations: ['radio:valley'], {route}"),
        )
        + &manifest("Route", "in", "sources: ['radio:*'], destinations: ['app:desk']")
}

fn refused(reason: &str) -> String {
    format!("requests_refused_total{{interface=\"plugin\",reason=\"{reason}\"}}")
}

fn hello(name: &str) -> Hello {
    let capabilities = Capabilities { text: true, ..Capabilities::default() };
    Hello { plugin: name.into(), version: "1".into(), protocol_version: 1, capabilities }
}

fn inbound(endpoint: &str, body: &str) -> Inbound {
    let (sender, kind) = ("ada".into(), "text".into());
    Inbound { endpoint: endpoint.into(), sender, kind, body: body.into(), ..Inbound::default() }
}

impl Server {
    async fn until_metric(&self, series: &str, value: f64) {
        let what = format!("{series} to be {value}");
        eventually(&what, async || (self.metric(series).await == Some(value)).then_some(())).await;
    }

    /// A connection that has not said hello.
    async fn plugin_socket(&self, name: &str) -> Plugin {
        Plugin::at(&self.path(&format!("data/plugins.d/{name}.sock"))).await
    }

    async fn plugin(&self, name: &str) -> Plugin {
        self.plugin_socket(name).await.greet(hello(name)).await
    }

    /// Takes and acknowledges at least `count` of what the plugin received.
    async fn at_desk(&self, count: usize) -> Vec<Value> {
        let mut all = Vec::new();
        eventually("the plugin's messages", async || {
            let more = self.receive("app:desk?max=1000&wait=1s").await;
            self.settle("ack", &more).await;
            all.extend(more);
            (all.len() >= count).then_some(())
        })
        .await;
        all
    }

    async fn bodies_at_desk(&self, count: usize) -> Vec<String> {
        self.at_desk(count).await.iter().map(|message| message["body"].as_str().unwrap().to_owned()).collect()
    }
}

struct Plugin(UnixStream);

impl Plugin {
    async fn at(socket: &Path) -> Self {
        Self(eventually("the plugin's socket", async || UnixStream::connect(socket).await.ok()).await)
    }

    async fn greet(mut self, hello: Hello) -> Self {
        self.write(Frame::Hello(hello)).await;
        assert_eq!(self.read().await, Some(Frame::HelloAck(HelloAck { protocol_version: 1, error: None })));
        self
    }

    async fn write(&mut self, frame: Frame) {
        self.0.write_all(&frame.encode().unwrap()).await.unwrap();
    }

    async fn say(&mut self, body: &str) {
        self.write(Frame::Inbound(inbound("valley", body))).await;
    }

    /// Nothing once the switch has closed the connection.
    async fn read(&mut self) -> Option<Frame> {
        let length =
            timeout(Duration::from_secs(60), self.0.read_u32()).await.expect("no frame came").ok()?;
        let mut body = vec![0; length as usize];
        self.0.read_exact(&mut body).await.unwrap();
        Some(Frame::decode(&body.into()).unwrap())
    }

    /// The next frame, which must be a send of this body.
    async fn expect(&mut self, body: &str) -> Outbound {
        match self.read().await {
            Some(Frame::Send(send)) if send.body == body => send,
            other => panic!("expected a send of {body:?}, and got {other:?}"),
        }
    }

    async fn confirm(&mut self, send: &Outbound) {
        self.write(Frame::DeliveryResult(DeliveryResult { corr: send.corr, delivered: true, detail: None }))
            .await;
    }
}
