//! Starting real switches on free ports, and talking to them.

use std::{
    collections::HashMap,
    fs,
    net::SocketAddr,
    path::PathBuf,
    process::{ExitStatus, Output, Stdio},
    time::{Duration, Instant},
};

use reqwest::{RequestBuilder, StatusCode};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

/// Each listener's name in the log, and the variable that sets its port.
const PORTS: &[(&str, &str)] = &[
    ("http", "TURNOUT_HTTP_PORT"),
    ("link", "TURNOUT_LINK_PORT"),
    ("status", "TURNOUT_STATUS_PORT"),
    ("edri", "TURNOUT_EDRI_PORT"),
    ("edri-other", "TURNOUT_EDRI_OTHER_PORT"),
];
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `check` gives something.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub async fn soon<T>(step: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, step).await.expect("gave up waiting")
}

/// One YAML document; `spec` is in flow style, without its braces.
pub fn manifest(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: turnout.dev/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n"
    )
}

/// `app:shop` to `app:billing`.
pub fn orders() -> String {
    manifest("Route", "orders", "sources: ['app:shop'], destinations: ['app:billing']")
}

pub fn key_of(name: &str) -> String {
    format!("{name}-key-0123456789abcdef0123456789abcdef")
}

pub fn token_of(name: &str) -> String {
    turnout_model::Key::new(key_of(name)).unwrap().token()
}

/// A SwitchSecret, and the Secret that holds its `key_of`.
pub fn switch_secret(name: &str) -> String {
    let keys = key_of(name);
    manifest("SwitchSecret", name, "")
        + &format!(
            "---\napiVersion: v1\nkind: Secret\nmetadata: {{name: {name}-turnout}}\nstringData: {{keys: {keys}}}\n"
        )
}

pub fn turnout() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_turnout"));
    command.kill_on_drop(true).stdin(Stdio::null());
    command
}

pub fn http_client() -> reqwest::ClientBuilder {
    let _ = (*turnout_client::net::crypto_provider()).clone().install_default();
    reqwest::Client::builder().no_proxy().tls_certs_only([])
}

pub async fn json_of(request: RequestBuilder) -> (StatusCode, Value) {
    let response = request.send().await.unwrap();
    (response.status(), response.json().await.unwrap())
}

/// A `turnout serve` in a directory of its own. It keeps its ports across restarts.
pub struct Server {
    pub dir: TempDir,
    /// `serve`, or `sidecar`.
    pub verb: &'static str,
    /// Where its config comes from.
    pub source: [&'static str; 2],
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// Port variables to leave out.
    pub unset: &'static [&'static str],
    pub http: reqwest::Client,
    listeners: HashMap<String, SocketAddr>,
    child: Option<Child>,
}

impl Server {
    /// Not yet running, so that `args` and `env` can be set.
    pub fn new(manifests: &str) -> Self {
        let (args, env, unset, listeners) = Default::default();
        let (dir, http) = (TempDir::new().unwrap(), http_client().build().unwrap());
        let server = Self {
            dir,
            verb: "serve",
            source: ["-f", "manifests.yaml"],
            args,
            env,
            unset,
            http,
            listeners,
            child: None,
        };
        fs::write(server.path("manifests.yaml"), manifests).unwrap();
        server
    }

    pub async fn start(manifests: &str) -> Self {
        let mut server = Self::new(manifests);
        server.run().await;
        server
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Gives it a certificate for `localhost`, and returns the PEM that a client should trust.
    pub fn use_tls(&mut self) -> String {
        let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        fs::write(self.path("tls.crt"), issued.cert.pem()).unwrap();
        fs::write(self.path("tls.key"), issued.signing_key.serialize_pem()).unwrap();
        self.env.extend(
            [("TURNOUT_TLS_CERT", "tls.crt"), ("TURNOUT_TLS_KEY", "tls.key")]
                .map(|(k, v)| (k.into(), v.into())),
        );
        issued.cert.pem()
    }

    /// A `turnout` that runs in the server's directory and finds its data directory.
    pub fn command(&self) -> Command {
        let mut command = turnout();
        command.current_dir(self.dir.path()).env("TURNOUT_DATA_DIR", "data");
        command
    }

    fn serve_command(&self) -> Command {
        let mut command = self.command();
        command.args([self.verb, "--log-format", "json"]).args(self.source).args(&self.args);
        for (interface, variable) in PORTS.iter().filter(|(_, variable)| !self.unset.contains(variable)) {
            command.env(variable, self.listeners.get(*interface).map_or(0, SocketAddr::port).to_string());
        }
        command.envs(self.env.clone());
        command
    }

    pub async fn run(&mut self) {
        let spawn =
            || self.serve_command().stderr(fs::File::create(self.path("log")).unwrap()).spawn().unwrap();
        let mut child = spawn();
        eventually("the switch to start", async || {
            if child.try_wait().unwrap().is_some() {
                // While it was down, another test may have been given one of its ports for a while.
                assert!(self.log().contains("Address already in use"), "the switch exited:\n{}", self.log());
                child = spawn();
            }
            self.logged("started").pop()
        })
        .await;
        // Its pooled connections led to the process that has ended.
        self.http = http_client().build().unwrap();
        let listeners = self.logged("listening").into_iter().map(|line| {
            (
                line["interface"].as_str().unwrap().to_owned(),
                line["address"].as_str().unwrap().parse().unwrap(),
            )
        });
        (self.listeners, self.child) = (listeners.collect(), Some(child));
    }

    /// What it says when it refuses to start.
    pub async fn refusal(&self) -> String {
        let Output { status, stderr, .. } =
            tokio::time::timeout(PATIENCE, self.serve_command().output()).await.expect("it started").unwrap();
        assert_eq!(status.code(), Some(1));
        String::from_utf8(stderr).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        let pid = self.child.as_ref().unwrap().id().unwrap();
        kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
    }

    pub async fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.child.take().unwrap().wait().await.unwrap()
    }

    pub async fn crash_and_restart(&mut self) {
        self.end(Signal::KILL).await;
        self.run().await;
    }

    /// Of the latest run.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    pub fn logged(&self, message: &str) -> Vec<Value> {
        let lines =
            self.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect::<Vec<Value>>();
        lines.into_iter().filter(|line| line["message"] == message).collect()
    }

    /// Replaces the manifests, and waits for this message to be logged once more.
    pub async fn edit(&self, manifests: &str, message: &str) {
        let before = self.logged(message).len();
        fs::write(self.path("manifests.new"), manifests).unwrap();
        fs::rename(self.path("manifests.new"), self.path("manifests.yaml")).unwrap();
        eventually(message, async || (self.logged(message).len() > before).then_some(())).await;
    }

    pub async fn reload(&self, manifests: &str) {
        self.edit(manifests, "config applied").await;
    }

    pub fn address(&self, interface: &str) -> SocketAddr {
        self.listeners[interface]
    }

    /// A request to the HTTP API; `path` follows `/v1/`.
    pub fn post(&self, path: &str) -> RequestBuilder {
        self.http.post(format!("http://{}/v1/{path}", self.address("http")))
    }

    /// In development mode. Returns the answer, which must be 202.
    pub async fn publish(&self, source: &str, body: impl Into<reqwest::Body>) -> Value {
        let (status, answer) = json_of(self.post(&format!("publish/{source}")).body(body)).await;
        assert_eq!(status, StatusCode::ACCEPTED, "{answer}");
        answer
    }

    /// In development mode. `address` may end in a query.
    pub async fn receive(&self, address: &str) -> Vec<Value> {
        let (status, answer) = json_of(self.post(&format!("receive/{address}"))).await;
        assert_eq!(status, StatusCode::OK, "{answer}");
        answer["messages"].as_array().unwrap().clone()
    }

    /// In development mode. `verb` is `ack` or `nack`.
    pub async fn settle(&self, verb: &str, messages: &[Value]) -> Value {
        let receipts: Vec<_> = messages.iter().map(|message| &message["receipt"]).collect();
        json_of(self.post(verb).json(&json!({"receipts": receipts}))).await.1
    }

    pub async fn status_page(&self, path: &str) -> String {
        let response =
            self.http.get(format!("http://{}{path}", self.address("status"))).send().await.unwrap();
        response.text().await.unwrap()
    }

    /// `series` is as it is scraped, without `turnout_`: `queue_depth{state="pending"}`.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let page = self.status_page("/metrics").await;
        page.lines().find_map(|line| line.strip_prefix(&format!("turnout_{series} "))?.parse().ok())
    }
}
