//! The admin API, and the commands that look into a running switch.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::{Output, Stdio},
};

use reqwest::{Method, RequestBuilder};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};
use turnout_wire::plugin::{Capabilities, Frame, Hello};

use crate::support::{Server, eventually, http_client, json_of, manifest, orders};

pub fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap()
}

pub fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

impl Server {
    pub fn admin(&self, method: Method, path: &str) -> RequestBuilder {
        let client = http_client().unix_socket(self.path("data/admin.sock")).build().unwrap();
        client.request(method, format!("http://localhost{path}"))
    }

    /// A GET that must succeed.
    pub async fn ask(&self, path: &str) -> Value {
        let (status, answer) = json_of(self.admin(Method::GET, path)).await;
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// `line` is split at spaces.
    pub async fn attempt(&self, line: &str) -> Output {
        self.command().args(line.split(' ')).output().await.unwrap()
    }

    /// The standard output of a command that must succeed.
    pub async fn says(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.attempt(line).await;
        assert!(status.success(), "turnout {line}: {}", text(stderr));
        text(stdout)
    }

    pub async fn reports(&self, line: &str) -> Value {
        serde_json::from_str(&self.says(&format!("{line} --json")).await).unwrap()
    }

    /// The standard error of a command that must fail.
    pub async fn complains(&self, line: &str) -> String {
        let Output { status, stderr, .. } = self.attempt(line).await;
        assert!(matches!(status.code(), Some(1 | 2)), "turnout {line} ended with {status}");
        text(stderr)
    }

    /// From `app:shop`, with these numbers as bodies.
    pub async fn publish_numbers(&self, numbers: std::ops::Range<u32>) {
        let messages: Vec<_> = numbers.map(|number| json!({"body": number.to_string()})).collect();
        let (status, answer) =
            json_of(self.post("batch/app:shop").json(&json!({"messages": messages}))).await;
        assert_eq!(status, 202, "{answer}");
    }
}

fn assert_has(object: &Value, wanted: &str) {
    let missing: Vec<_> = wanted.split(' ').filter(|key| !keys(object).contains(key)).collect();
    assert!(missing.is_empty(), "{object} lacks {missing:?}");
}

#[tokio::test]
async fn the_socket_is_private_replaced_when_stale_and_removed_on_exit() {
    let mut server = Server::new(&orders());
    assert!(server.complains("status").await.contains("no switch is running in data"));
    server.run().await;
    let socket = server.path("data/admin.sock");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let node_id = server.reports("status").await["node_id"].clone();
    server.end(Signal::KILL).await;
    assert!(socket.exists());
    assert!(server.complains("queue").await.contains("no switch is running in data"));
    server.run().await;
    assert_eq!(server.reports("status").await["node_id"], node_id);
    server.refusal().await;
    assert!(server.says("status").await.contains("ready"), "a second process took the socket");
    assert!(server.end(Signal::TERM).await.success());
    assert!(!socket.exists());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_data_directory_too_long_for_a_socket_address_works() {
    let (mut server, long) = (Server::new(&orders()), "d".repeat(200));
    server.args = vec!["--data-dir".into(), long.clone()];
    server.run().await;
    server.publish("app:shop", "x").await;
    assert_eq!(server.reports(&format!("status --data-dir {long}")).await["queue"], json!({"pending": 1}));
    assert!(server.path(&long).join("admin.sock").exists());
}

#[tokio::test]
async fn relayfabrics_paths_keep_their_shapes() {
    let limits = "limits: {perSender: {messagesPerMinute: 30}, global: {queueMax: 500}}, transports: \
                  [{name: hooks, http: {endpoints: {a: {url: 'http://127.0.0.1/'}}}, budget: {messagesPerMinute: 6}}]";
    let route = "sources: ['app:shop'], destinations: ['app:a', 'app:b'], render: {maxChars: 400}";
    let server = Server::start(
        &(manifest("Switch", "default", limits)
            + &manifest("Route", "chat", route)
            + &manifest("Policy", "small", "rules: {maxPayload: 4096}")),
    )
    .await;
    assert_eq!(server.ask("/v1/queue").await, json!({}));
    let published =
        json_of(server.post("publish/app:shop").header("turnout-sender", "ada").body("secret")).await.1;
    server.settle("ack", &server.receive("app:a").await).await;

    let status = server.ask("/v1/status").await;
    assert_has(&status, "node node_id public plugins queue");
    assert_eq!(
        (&status["node"], &status["queue"]),
        (&json!("default"), &json!({"delivered": 1, "pending": 1}))
    );
    assert_eq!(server.ask("/v1/queue").await, status["queue"]);

    let waiting = &server.ask("/v1/queue?state=pending&limit=0").await["deliveries"][0];
    assert_has(waiting, "message_id route destination state reason attempts created_at updated_at");
    assert_eq!((&waiting["message_id"], &waiting["destination"]), (&published["id"], &json!("app:b")));

    let trace = server.ask(&format!("/v1/messages/{}", published["id"].as_str().unwrap())).await;
    assert_has(&trace, "id source kind created_at received_at expires_at body_bytes deliveries");
    let delivered = &trace["deliveries"][0];
    assert_has(delivered, "route destination priority state attempts reason next_attempt expires_at");
    assert_eq!((&delivered["state"], &delivered["priority"]), (&json!("delivered"), &json!(2)));
    assert_eq!((&delivered["changes"], &trace["body_bytes"]), (&json!(["tagged"]), &json!(6)));
    assert!(!trace.to_string().contains("secret") && !trace.to_string().contains("\"ada\""));
    let (status, unknown) = json_of(server.admin(Method::GET, "/v1/messages/nothing")).await;
    assert!(status == 404 && unknown["error"].is_string());

    let route = &server.ask("/v1/routes").await["routes"][0];
    assert_has(route, "name sources destinations identity_mode render policies");
    assert_eq!(
        (&route["render"], &route["policies"]),
        (&json!({"tag": "alias", "max_chars": 400}), &json!(["small"]))
    );
    assert_eq!(
        server.ask("/v1/limits").await,
        json!({
            "per_sender": {"messages_per_minute": 30, "bytes_per_hour": 0},
            "per_route": {"queue_max": 0},
            "global": {"queue_max": 500, "cas_max_bytes": 0},
            "transport_budgets": {"hooks": {"messages_per_minute": 6}},
        })
    );
    let metrics = server.admin(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
    assert!(metrics.contains("turnout_queue_depth{state=\"pending\"} 1"));
}

#[tokio::test]
async fn a_plugin_is_reported_before_and_after_its_hello() {
    let server =
        Server::start(&manifest("Switch", "default", "transports: [{name: radio, plugin: {}}]")).await;
    let connect = async || UnixStream::connect(server.path("data/plugins.d/radio.sock")).await.ok();
    let mut plugin = eventually("the plugin's socket", connect).await;
    let absent = json!({"radio": {"connected": false, "capabilities": null, "gauges": {}}});
    assert_eq!(server.ask("/v1/plugins").await, absent);
    let capabilities = Capabilities { max_payload: Some(10), ..Capabilities::default() };
    let hello = Hello { plugin: "radio".into(), version: "1".into(), protocol_version: 1, capabilities };
    plugin.write_all(&Frame::Hello(hello).encode().unwrap()).await.unwrap();
    eventually("the hello", async || server.says("status").await.contains("radio up").then_some(())).await;
    let present = &server.ask("/v1/plugins").await["radio"];
    assert_eq!((&present["connected"], &present["capabilities"]["max_payload"]), (&json!(true), &json!(10)));

    let route = manifest("Route", "out", "sources: ['app:shop'], destinations: ['radio:all']");
    server.reload(&(fs::read_to_string(server.path("manifests.yaml")).unwrap() + &route)).await;
    let is_too_large =
        async || server.says("explain --from app:shop --size 11").await.contains("PAYLOAD_TOO_LARGE");
    eventually("explain to know the plugin's cap", async || is_too_large().await.then_some(())).await;
}

#[tokio::test]
async fn a_bad_request_is_told_what_is_wrong() {
    let server = Server::start(&orders()).await;
    for (path, cause) in [
        ("/v1/queue?state=lost", "expected one of `pending`"),
        ("/v1/queue?route=orders", "needs a state"),
        ("/v1/queue?state=pending&cursor=x", "not a cursor"),
        ("/v1/dead-letters?rout=orders", "unknown field `rout`"),
        ("/v1/dead-letters?older_than=soon", "neither an age"),
        ("/v1/dead-letters?state=pending", "dead_letter or expired"),
        ("/v1/dead-letters/count?letters=1,,2", "not the number"),
        ("/v1/dead-letters/first", "first"),
    ] {
        let (status, answer) = json_of(server.admin(Method::GET, path)).await;
        assert!(status == 400 && answer["message"].as_str().unwrap().contains(cause), "{path}: {answer}");
    }
}

#[tokio::test]
async fn paging_gives_every_delivery_once_newest_first() {
    let server = Server::start(&orders()).await;
    server.publish_numbers(0..2500).await;
    assert_eq!(
        server.ask("/v1/queue?state=pending&limit=5000").await["deliveries"].as_array().unwrap().len(),
        1000
    );
    let first = server.reports("queue --state pending --limit 1500").await;
    let cursor = first["next"].as_str().unwrap();
    let rest = server.reports(&format!("queue --state pending --limit 1500 --cursor {cursor}")).await;
    let pages = [&first, &rest].map(|page| page["deliveries"].as_array().unwrap());
    let ids: Vec<_> = pages.into_iter().flatten().map(|one| one["message_id"].as_str().unwrap()).collect();
    assert_eq!((ids.len(), &rest["next"]), (2500, &Value::Null));
    assert!(ids.is_sorted_by(|newer, older| newer > older));
    assert_eq!(server.reports("queue").await["totals"], json!({"pending": 2500}));
    assert!(server.says("queue").await.contains("2,500"));
    assert_eq!(server.reports("queue --route other").await["destinations"], json!([]));
}

#[tokio::test]
async fn a_closed_pipe_ends_a_command_quietly() {
    let server = Server::start(&orders()).await;
    for line in
        ["status", "routes --json", "queue --watch", "completions zsh", "check -f manifests.yaml --json"]
    {
        let (_, closed) = std::io::pipe().unwrap();
        let child =
            server.command().args(line.split(' ')).stdout(closed).stderr(Stdio::piped()).spawn().unwrap();
        let ended = child.wait_with_output().await.unwrap();
        assert_eq!((ended.status.code(), text(ended.stderr).as_str()), (Some(0), ""), "{line}");
    }
}

#[tokio::test]
async fn events_follow_a_message_and_end_with_the_switch() {
    let mut server = Server::start(&orders()).await;
    let mut command = server.command();
    let mut reader =
        command.args(["events", "--json"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(reader.stderr.as_mut().unwrap()).read_line(&mut String::new()).await.unwrap();
    let publish = server.post("publish/app:shop").header("turnout-sender", "+15555550142").body("secret");
    let id = json_of(publish).await.1["id"].clone();
    server.settle("ack", &server.receive("app:billing").await).await;
    let mut lines = BufReader::new(reader.stdout.take().unwrap()).lines();
    let mut next =
        async || serde_json::from_str::<Value>(&lines.next_line().await.unwrap().unwrap()).unwrap();
    let (ingress, delivery) = (next().await, next().await);
    assert_eq!(keys(&ingress), ["event", "id", "protocol", "routes", "sender_masked", "source", "ts"]);
    assert_eq!((&ingress["id"], &ingress["sender_masked"]), (&id, &json!("app:+1****0142")));
    assert_eq!((&delivery["id"], &delivery["state"]), (&id, &json!("delivered")));
    assert!(server.end(Signal::TERM).await.success());
    assert!(reader.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_slow_reader_is_told_how_many_events_it_missed_and_delays_no_exit() {
    const PUBLISHED: u32 = 20_000;
    let mut server = Server::start(&orders()).await;
    let mut slow = server.admin(Method::GET, "/v1/events").send().await.unwrap();
    let _stalled = server.admin(Method::GET, "/v1/events").send().await.unwrap();
    server.publish_numbers(0..PUBLISHED / 2).await;
    server.publish_numbers(PUBLISHED / 2..PUBLISHED).await;
    let (mut unread, mut seen, mut missed) = (String::new(), 0, 0);
    while seen + missed < u64::from(PUBLISHED) {
        unread += str::from_utf8(&slow.chunk().await.unwrap().unwrap()).unwrap();
        let whole: String = unread.drain(..unread.rfind('\n').unwrap_or(0)).collect();
        for data in whole.lines().filter_map(|line| line.strip_prefix("data: ")) {
            match serde_json::from_str::<Value>(data).unwrap()["count"].as_u64() {
                Some(count) => missed += count,
                None => seen += 1,
            }
        }
    }
    assert!(missed > 0 && seen + missed == u64::from(PUBLISHED), "{seen} seen, {missed} missed");
    assert!(server.end(Signal::TERM).await.success());
    assert!(!server.log().contains("did not finish in time"));
}

#[tokio::test]
async fn explain_on_a_running_switch_predicts_the_delivery_and_sees_who_is_connected() {
    let route = |name, to, more| {
        manifest("Route", name, &format!("sources: ['app:shop'], destinations: ['{to}'], {more}"))
    };
    let manifests = route("radio", "app:radio", "render: {maxChars: 16}")
        + &route("live", "app:live", "when: destination.connected");
    let server = Server::start(&manifests).await;
    let (body, question) = ("0123456789".repeat(3), "explain --from app:shop --sender ada --body");
    let explained = server.reports(&format!("{question} {body}")).await;
    assert_eq!(explained["deliveries"][1]["verdict"], "skipped");
    assert_eq!(server.ask("/v1/queue").await, json!({}));
    json_of(server.post("publish/app:shop").header("turnout-sender", "ada").body(body)).await;
    assert_eq!(server.receive("app:radio").await[0]["body"], explained["deliveries"][0]["text"]);

    let _receiver = tokio::spawn(server.post("receive/app:live?wait=5m").send());
    let is_sent =
        async || server.reports("explain --from app:shop").await["deliveries"][1]["verdict"] == "sent";
    eventually("the receiver to count", async || is_sent().await.then_some(())).await;
    assert!(server.says("explain --from app:shop --size 900Gi").await.contains("PAYLOAD_TOO_LARGE"));
    assert_eq!(
        server.says("graph --format dot").await,
        server.says("graph --format dot -f manifests.yaml").await
    );
}

#[tokio::test]
async fn a_backup_taken_under_load_restores_to_a_whole_queue() {
    let both = manifest("Route", "both", "sources: ['app:shop'], destinations: ['app:a', 'app:b']");
    let server = Server::start(&both).await;
    server.publish_numbers(0..100).await;
    let load = async {
        for number in 100..5000 {
            server.publish("app:shop", number.to_string()).await;
        }
        std::future::pending().await
    };
    let streamed = tokio::select! {
        streamed = async { server.says("backup copy.db").await; server.attempt("backup -").await.stdout } => streamed,
        never = load => never,
    };
    assert!(server.complains("backup copy.db").await.contains("already exists"));
    assert_eq!(server.path("copy.db").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    for copy in [fs::read(server.path("copy.db")).unwrap(), streamed] {
        let mut restored = Server::new(&both);
        fs::create_dir(restored.path("data")).unwrap();
        fs::write(restored.path("data/queue.db"), copy).unwrap();
        restored.run().await;
        let (a, b) = (restored.receive("app:a?max=9000").await, restored.receive("app:b?max=9000").await);
        assert!(a.len() >= 100 && a.len() == b.len(), "{} and {}", a.len(), b.len());
        assert!(
            a.iter()
                .enumerate()
                .all(|(number, message)| message["body"].as_str() == Some(&number.to_string()))
        );
    }
    let mut left = fs::read_dir(server.path("data")).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(!left.any(|name| name.to_str().unwrap().contains("backup")));
}

#[tokio::test]
async fn the_committed_openapi_document_is_the_one_served_and_is_complete() {
    let server = Server::start(&orders()).await;
    let (served, path) =
        (server.ask("/v1/openapi.json").await, concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/openapi.json"));
    let document = format!("{served:#}\n");
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(path, &document).unwrap();
    }
    let advice = "run `UPDATE_OPENAPI=1 cargo test --workspace --test it openapi`";
    assert!(fs::read_to_string(path).unwrap() == document, "docs/openapi.json is stale: {advice}");
    for reference in document.split("\"$ref\": \"#").skip(1).map(|rest| rest.split('"').next().unwrap()) {
        assert!(served.pointer(reference).is_some(), "{reference} is not in the document");
    }
    assert_eq!(served["components"]["schemas"]["Code"]["enum"], json!(turnout_wire::Code::ALL));
    // The admin paths are routed from their descriptions, and these are not.
    let paths =
        served["paths"].as_object().unwrap().iter().filter(|(_, path)| path["post"]["tags"][0] == "messages");
    for (path, _) in paths {
        let request = server.post(&path.replace("/v1/", "").replace("{address}", "app:shop"));
        assert_ne!(json_of(request).await.1["code"], "NOT_FOUND", "{path}");
    }
}
