//! `turnout send`, `recv` and `bench`.

use std::{fs, process::Stdio};

use serde_json::{Value, json};
use tokio::{process::Command, time::timeout};
use turnout_client::net::HANDSHAKE_TIMEOUT;

use crate::{
    link::PATIENCE,
    support::{Server, key_of, orders, switch_secret},
};

fn command(server: &Server, words: &str) -> Command {
    let mut command = server.command();
    command
        .args(words.split(' '))
        .env("TURNOUT_SERVER", format!("localhost:{}", server.address("link").port()));
    command
}

/// Standard output if it succeeds, and standard error if it fails.
async fn outcome(command: &mut Command) -> Result<Vec<u8>, String> {
    let output = timeout(PATIENCE, command.output()).await.unwrap().unwrap();
    if output.status.success() { Ok(output.stdout) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

async fn run(server: &Server, words: &str) -> String {
    String::from_utf8(outcome(&mut command(server, words)).await.unwrap()).unwrap()
}

async fn run_json(server: &Server, words: &str) -> Value {
    serde_json::from_str(&run(server, words).await).unwrap()
}

async fn assert_fails(server: &Server, words: &str, cause: &str) {
    let error = outcome(&mut command(server, words)).await.unwrap_err();
    assert!(error.contains(cause), "{error}");
}

#[tokio::test]
async fn recv_takes_no_more_than_its_count() {
    let server = Server::start(&orders()).await;
    for body in ["one", "two", "three"] {
        assert!(run(&server, &format!("send app:shop {body}")).await.starts_with("accepted "));
    }
    assert_eq!(run(&server, "recv app:billing --count 2").await, "one\ntwo\n");
    assert_eq!(server.metric("messages_egress_total").await, Some(2.0));
    let last = run_json(&server, "recv app:billing --count 1 --json").await;
    assert_eq!((&last["body"], &last["attempt"]), (&json!("three"), &json!(1)));
    assert_eq!(run(&server, "recv app:billing --wait 50ms").await, "");
    assert_fails(&server, "recv app:billing --wait 50ms --count 1", "only 0 of 1 messages came").await;
}

#[tokio::test]
async fn standard_input_arrives_byte_for_byte() {
    let server = Server::start(&orders()).await;
    let body: Vec<u8> = (0..=255).cycle().take(100_000).collect();
    fs::write(server.path("body"), &body).unwrap();
    outcome(command(&server, "send app:shop").stdin(fs::File::open(server.path("body")).unwrap()))
        .await
        .unwrap();
    assert!(outcome(&mut command(&server, "recv app:billing --count 1 --raw")).await.unwrap() == body);
}

#[tokio::test]
async fn options_reach_the_receiver_and_a_repeated_id_is_a_duplicate() {
    let server = Server::start(&orders()).await;
    let send =
        "send app:shop hi --json --kind order --priority high --ttl 1h --idempotency-key 17 --header a=b=c";
    let (first, second) = (run_json(&server, send).await, run_json(&server, send).await);
    assert_eq!(
        (&first["duplicate"], &second["duplicate"], &second["id"]),
        (&json!(false), &json!(true), &first["id"])
    );
    let received = run_json(&server, "recv app:billing --count 1 --json").await;
    let fields = ["id", "kind", "priority", "key", "headers"].map(|field| &received[field]);
    assert_eq!(json!(fields), json!([first["id"], "order", "high", "17", {"a": "b=c"}]));
}

#[tokio::test]
async fn attachments_are_saved_or_left_queued_but_never_dropped() {
    let server = Server::start(&orders()).await;
    fs::write(server.path("in voice.pdf"), "%PDF").unwrap();
    let sent =
        outcome(command(&server, "send app:shop hi --json --attach").arg("in voice.pdf")).await.unwrap();
    let sent: Value = serde_json::from_slice(&sent).unwrap();
    assert_fails(&server, "recv app:billing --count 1", "--save-attachments").await;
    assert_eq!(run(&server, "recv app:billing --count 1 --save-attachments saved").await, "hi\n");
    let saved = server.path(&format!("saved/{}-1-in_voice.pdf", sent["id"].as_str().unwrap()));
    assert_eq!(fs::read_to_string(saved).unwrap(), "%PDF");
}

#[tokio::test]
async fn what_cannot_be_written_out_is_not_acknowledged() {
    let server = Server::start(&orders()).await;
    run(&server, "send app:shop kept").await;
    let (_, closed_pipe) = std::io::pipe().unwrap();
    let recv =
        command(&server, "recv app:billing").stdout(closed_pipe).stderr(Stdio::piped()).spawn().unwrap();
    let output = timeout(PATIENCE, recv.wait_with_output()).await.unwrap().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("cannot write to standard output"));
    assert_eq!(run(&server, "recv app:billing --count 1").await, "kept\n");
}

#[tokio::test]
async fn credentials_come_from_files_and_mistakes_are_named() {
    let mut server = Server::new(&(orders() + &switch_secret("shop")));
    server.use_tls();
    server.run().await;
    fs::write(
        server.path("keys"),
        format!("\u{feff}# current\r\n{}\r\n{}\r\n", key_of("shop"), key_of("old")),
    )
    .unwrap();
    fs::write(server.path("wrong"), key_of("wrong")).unwrap();
    run(&server, "send app:shop hi --key-file keys --ca-file tls.crt").await;
    let http_port = format!("send app:shop hi --server {}", server.address("http"));
    for (words, cause) in [
        ("send app:shop hi", "none was given\nhint: pass the key of a SwitchSecret with --key-file"),
        ("send app:shop hi --key-file keys --ca-file tls.crt --server-name other", "with --server-name"),
        ("send app:shop hi --server http://localhost:8880", "is not a server address"),
        ("send app:shop hi --key-file wrong", "does not accept this key"),
        ("send app:shop hi --key-file missing", "cannot use the key file missing"),
        ("send app:shop hi --key-file keys --ca-file keys", "holds no PEM certificate"),
        ("send app:billing hi --key-file keys", "FORBIDDEN"),
        ("send app:shop/unrouted hi --key-file keys", "NO_ROUTE"),
        ("send app:shop/unrouted hi --key-file keys", "hint: the address is the sender's own"),
        ("recv app:billing --key-file keys", "FORBIDDEN"),
        (&http_port, "is not a link port: it speaks HTTP"),
    ] {
        assert_fails(&server, words, cause).await;
    }
}

#[tokio::test]
async fn the_https_port_in_place_of_the_link_port_is_named_with_a_remedy() {
    let mut server = Server::new(&orders());
    server.use_tls();
    server.run().await;
    let words =
        format!("send app:shop hi --ca-file tls.crt --server localhost:{}", server.address("http").port());
    // Not `outcome`, since the handshake has to run out of time first.
    let output = timeout(HANDSHAKE_TIMEOUT + PATIENCE, command(&server, &words).output()).await;
    let error = String::from_utf8(output.unwrap().unwrap().stderr).unwrap();
    assert!(error.contains("hint: check that --server names the switch's --link-port"), "{error}");
}

#[tokio::test]
async fn a_switch_that_is_not_running_is_named_with_a_remedy() {
    // Bound and not listening, so that no other test can be given the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    for words in ["send app:shop hi", "recv app:billing", "bench"] {
        let mut command = crate::support::turnout();
        command.args(words.split(' ')).env("TURNOUT_SERVER", closed.local_addr().unwrap().to_string());
        let error = outcome(&mut command).await.unwrap_err();
        assert!(error.contains("Connection refused") && error.contains("hint: start a switch"), "{error}");
    }
}

#[tokio::test]
async fn a_certificate_that_is_marked_as_an_authority_is_named_with_a_remedy() {
    let mut server = Server::new(&orders());
    server.use_tls();
    let key = rcgen::KeyPair::generate().unwrap();
    let mut marked = rcgen::CertificateParams::new(["localhost".to_owned()]).unwrap();
    marked.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    fs::write(server.path("tls.crt"), marked.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(server.path("tls.key"), key.serialize_pem()).unwrap();
    server.run().await;
    assert_fails(&server, "send app:shop hi --ca-file tls.crt", "basicConstraints=CA:FALSE").await;
}

#[tokio::test]
async fn a_receiver_on_a_misspelt_address_is_logged() {
    let server = Server::start(&orders()).await;
    run(&server, "recv app:billing --wait 1ms").await;
    run(&server, "recv app:biling --wait 1ms").await;
    let warnings = server.logged("a receiver waits where no Route delivers");
    assert_eq!(Vec::from_iter(warnings.iter().map(|line| &line["address"])), ["app:biling"]);
}

#[tokio::test]
async fn bench_verifies_and_acknowledges_every_message_on_the_example() {
    let server = Server::start(include_str!("../../../examples/bench.yaml")).await;
    run(&server, "send app:bench-in left-over").await;
    let report = run_json(&server, "bench --size 100 --count 5000 --window 300 --json").await;
    assert_eq!(json!([report["count"], report["duplicates"], report["foreign"]]), json!([5000, 0, 1]));
    assert!(report["messages_per_second"].as_f64().unwrap() > 0.0 && report["latency_ms"]["p99"].is_f64());
    assert_eq!(server.metric("messages_egress_total").await, Some(5001.0));
    assert_fails(&server, "bench --size 1", "at least 16 bytes").await;
    server.reload(&orders()).await;
    assert_fails(&server, "bench", "examples/bench.yaml").await;
}
