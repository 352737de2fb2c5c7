//! `turnout serve` with nothing but `EDRI_SWITCH_*` variables.

use std::{fs, net::TcpListener};

use crate::{
    edri_support::*,
    support::{Server, key_of, manifest, switch_secret},
};

/// Not yet running. Names are without their `EDRI_SWITCH_`.
pub fn stand_in(variables: &[(&str, &str)]) -> Server {
    let mut server = Server::new("");
    server.source = ["--data-dir", "data"];
    server.unset = &["TURNOUT_EDRI_PORT", "TURNOUT_STATUS_PORT"];
    let all = [("PORT", "0"), ("STATUS_PORT", "0")].iter().chain(variables);
    server.env = all.map(|(name, value)| (format!("EDRI_SWITCH_{name}"), (*value).into())).collect();
    server
}

fn taken_port() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    (listener, port)
}

#[tokio::test]
async fn it_refuses_to_start_where_edris_switch_does() {
    let (_held, taken) = taken_port();
    let cases = [
        ("SECRET", "short", "EDRI_SWITCH_SECRET: the key has 5 bytes"),
        ("SECRET_FILE", "missing", "EDRI_SWITCH_SECRET_FILE: cannot read missing"),
        ("SECRET_FILE", "comments", "EDRI_SWITCH_SECRET_FILE: comments: there is no key"),
        ("HOST", "0.0.0.0", "EDRI_SWITCH_HOST: without a key"),
        ("HOST", "", "EDRI_SWITCH_HOST: without a key"),
        ("STATUS_HOST", "::", "EDRI_SWITCH_STATUS_HOST: without a key"),
        ("PORT", "", "EDRI_SWITCH_PORT: \"\" is not a port number"),
        ("MAX_MESSAGE", "64M", "EDRI_SWITCH_MAX_MESSAGE: \"64M\" is not a number of bytes"),
        ("PORT", &taken, "(--edri-port): Address already in use"),
    ];
    for (name, value, cause) in cases {
        let server = stand_in(&[(name, value)]);
        fs::write(server.path("comments"), "# no key\n").unwrap();
        let refusal = server.refusal().await;
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[tokio::test]
async fn a_taken_port_stops_turnout_but_not_the_stand_in() {
    let (_held, taken) = taken_port();
    let mut stand_in = stand_in(&[("STATUS_PORT", &taken)]);
    for (variable, interface) in
        [("HTTP", "http"), ("LINK", "link"), ("EDRI_OTHER", "edri-other"), ("STATUS", "status")]
    {
        let mut plain = Server::new(&switch(""));
        plain.env.push((format!("TURNOUT_{variable}_PORT"), taken.clone()));
        assert!(plain.refusal().await.contains(&format!("(--{interface}-port): Address already in use")));
        stand_in.env.extend(plain.env.pop());
    }
    stand_in.run().await;
    assert_eq!(stand_in.logged("running on without a port").len(), 4);
    Peer::join(&stand_in, V2).await.expect_nothing().await;
}

#[tokio::test]
async fn the_status_port_can_be_turned_off_and_the_size_limit_set() {
    let mut server =
        stand_in(&[("STATUS_ENABLED", "no"), ("STATUS_HOST", "0.0.0.0"), ("MAX_MESSAGE", "1_000")]);
    server.run().await;
    assert!(server.logged("listening").iter().all(|line| line["interface"] != "status"));
    let mut peer = Peer::join(&server, V2).await;
    peer.send_acked(peer.id, &"x".repeat(1000 - 16)).await;
    peer.send(peer.id, &"x".repeat(1000 - 15)).await;
    peer.until_half_closed().await;
    assert!(peer.acks.is_empty());
}

#[tokio::test]
async fn the_key_from_the_environment_is_the_switch_secret_edri() {
    let route = manifest("Route", "out", "sources: ['edri:edri'], destinations: ['edri:b']");
    let mut server = Server::new(&(switch_secret("b") + &route));
    server.env.push(("EDRI_SWITCH_SECRET".into(), key_of("a")));
    server.run().await;
    let mut receiver = Peer::of(&server, "b", V2).await;
    Peer::of(&server, "a", V2).await.send_acked(receiver.id, "across").await;
    receiver.expect(&["across"]).await;

    server.edit(&switch_secret("edri"), "keeping the old config").await;
    assert!(server.log().contains("the manifests have one of that name too"));
}
