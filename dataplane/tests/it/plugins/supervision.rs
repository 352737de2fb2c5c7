//! Launching a plugin's command, by the switch or by `turnout plugin-run`.

use std::{collections::BTreeMap, fs, os::unix::fs::FileTypeExt};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};
use turnout_wire::plugin::Frame;

use super::{Plugin, hello, radio, refused};
use crate::support::{Server, eventually, orders};

/// Leaves its environment in `env`, and adds a line to `runs` with its own id and that of a child.
const SCRIPT: &str =
    "trap 'echo finished >> ends; exit' TERM; env > env; sleep 120 & echo $$ $! >> runs; wait";
const RESTARTING: &str = "the plugin is not running; starting it again";

fn running(script: &str, more: &str) -> String {
    radio(&format!("command: {}, {more}", json!(["sh", "-c", script])))
}

fn with_secret(manifests: String, value: &str) -> String {
    manifests
        + &format!("---\napiVersion: v1\nkind: Secret\nmetadata: {{name: s}}\nstringData: {{k: {value}}}\n")
}

/// The processes of the script's run with this number, from 1.
async fn run_of(server: &Server, number: usize) -> Vec<i32> {
    eventually("the plugin to run", async || {
        let runs = fs::read_to_string(server.path("runs")).ok()?;
        Some(runs.lines().nth(number - 1)?.split(' ').map(|pid| pid.parse().unwrap()).collect())
    })
    .await
}

fn environment(server: &Server) -> BTreeMap<String, String> {
    let lines = fs::read_to_string(server.path("env")).unwrap();
    lines.lines().filter_map(|line| line.split_once('=')).map(|(k, v)| (k.into(), v.into())).collect()
}

/// Its state, its parent and its group.
fn stat(pid: i32) -> Option<(String, i32, i32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    Some((fields[0].to_owned(), fields[1].parse().ok()?, fields[2].parse().ok()?))
}

async fn ended(pids: &[i32]) {
    let has_ended = |pid: &i32| stat(*pid).is_none_or(|(state, ..)| state == "Z");
    eventually("the plugin's processes to end", async || pids.iter().all(has_ended).then_some(())).await;
}

fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

#[tokio::test]
async fn a_command_gets_relayfabric_s_variables_and_its_secrets_but_no_key_of_the_switch() {
    let spec = "env: {OWN: mine}, config: {login: ['${secret:s/k}']}";
    let mut server = Server::new(&with_secret(running(SCRIPT, spec), "hunter2"));
    server.env = ["ANY_NAME", "TURNOUT_KEY", "LC_TIME"].map(|name| (name.into(), "POSIX".into())).into();
    server.run().await;
    let (pids, env) = (run_of(&server, 1).await, environment(&server));
    let socket = server.path("data/plugins.d/radio.sock").canonicalize().unwrap();
    let expected = [
        ("RELAYFABRIC_SOCKET", socket.to_str().unwrap()),
        ("RELAYFABRIC_PLUGIN_NAME", "radio"),
        ("RELAYFABRIC_PLUGIN_CONFIG", r#"{"login":["hunter2"]}"#),
        ("PYTHONUNBUFFERED", "1"),
        ("OWN", "mine"),
        ("LC_TIME", "POSIX"),
    ];
    expected.into_iter().for_each(|(name, value)| assert_eq!(env[name], value));
    assert!(!env.keys().any(|name| name == "ANY_NAME" || name.starts_with("TURNOUT_")), "{:?}", env.keys());
    let (_, switch, group) = stat(pids[0]).unwrap();
    assert_ne!(group, stat(switch).unwrap().2);

    assert!(server.end(Signal::TERM).await.success());
    assert!(server.path("ends").exists() && !server.log().contains("hunter2"));
    ended(&pids).await;
}

#[tokio::test]
async fn nothing_of_a_plugin_outlives_its_exit_or_a_kill_of_the_switch() {
    let mut server = Server::start(&running(SCRIPT, "")).await;
    let first = run_of(&server, 1).await;
    assert_eq!(environment(&server)["RELAYFABRIC_PLUGIN_CONFIG"], "{}");
    signal(first[0], Signal::KILL);
    let second = run_of(&server, 2).await;
    ended(&first).await;
    server.end(Signal::KILL).await;
    ended(&second).await;
}

#[tokio::test]
async fn a_command_that_fails_is_retried_ever_later_and_a_new_one_starts_at_once() {
    let server = Server::start(&radio("command: [no-such-plugin]")).await;
    let tries =
        eventually("two tries", async || Some(server.logged(RESTARTING)).filter(|t| t.len() >= 2)).await;
    assert_eq!([&tries[0]["seconds"], &tries[1]["seconds"]], [1, 5]);
    assert_eq!(tries[0]["cause"], "cannot run \"no-such-plugin\": No such file or directory (os error 2)");
    server.reload(&running(SCRIPT, "")).await;
    run_of(&server, 1).await;
}

#[tokio::test]
async fn a_plugin_is_restarted_for_its_own_config_or_silence_and_for_no_other_change() {
    let manifests =
        |value| with_secret(running(SCRIPT, "ping: true, timeout: 2s, config: {a: '${secret:s/k}'}"), value);
    let server = Server::start(&manifests("old")).await;
    let first = run_of(&server, 1).await;
    server.reload(&(manifests("old") + &orders())).await;
    let _silent = server.plugin("radio").await;
    run_of(&server, 2).await;
    ended(&first).await;
    assert_eq!(server.logged(RESTARTING).len(), 1, "it was not the silence that restarted it");
    server.reload(&manifests("new")).await;
    run_of(&server, 3).await;
    assert_eq!(environment(&server)["RELAYFABRIC_PLUGIN_CONFIG"], r#"{"a":"new"}"#);
}

#[tokio::test]
async fn a_plugin_that_ignores_sigterm_is_killed() {
    let mut server = Server::start(&running("trap '' TERM; sleep 120 & echo $$ $! >> runs; wait", "")).await;
    let pids = run_of(&server, 1).await;
    assert!(server.end(Signal::TERM).await.success());
    assert_eq!(server.logged("plugin stopped")[0]["cause"], "signal: 9 (SIGKILL)");
    ended(&pids).await;
}

/// A switch, not yet running, that must leave the launching to others.
fn pod(more: &str, secret: &str) -> Server {
    let mut server = Server::new(&pod_manifests(more, secret));
    server.args = vec!["--plugin-dir".into(), "pod".into()];
    server
}

fn pod_manifests(more: &str, secret: &str) -> String {
    with_secret(running("touch launched", &format!("config: {{a: '${{secret:s/k}}'}}, {more}")), secret)
}

fn plugin_run(server: &Server, mut turnout: Command, script: &str) -> Child {
    turnout.args([
        "plugin-run",
        "--name",
        "radio",
        "--socket",
        "pod/radio/plugin.sock",
        "--",
        "sh",
        "-c",
        script,
    ]);
    turnout.current_dir(server.dir.path()).env("OF_THE_IMAGE", "kept").kill_on_drop(true);
    turnout.stderr(fs::File::create(server.path("plugin.log")).unwrap()).spawn().unwrap()
}

async fn plugin_run_says(server: &Server, words: &str) {
    eventually(words, async || fs::read_to_string(server.path("plugin.log")).ok()?.find(words)).await;
}

#[tokio::test]
async fn plugin_run_waits_for_the_switch_and_restarts_the_plugin_whenever_it_must() {
    let mut server = pod("", "old");
    let mut supervisor = plugin_run(&server, server.command(), SCRIPT);
    plugin_run_says(&server, "waiting for the switch").await;
    assert!(!server.path("runs").exists());
    server.run().await;
    let (first, env) = (run_of(&server, 1).await, environment(&server));
    assert_eq!([&env["RELAYFABRIC_PLUGIN_CONFIG"], &env["OF_THE_IMAGE"]], [r#"{"a":"old"}"#, "kept"]);
    let mut shared = fs::read_dir(server.path("pod/radio")).unwrap();
    assert!(shared.all(|entry| entry.unwrap().file_type().unwrap().is_socket()), "a file may hold a secret");

    signal(first[0], Signal::KILL);
    run_of(&server, 2).await;

    let mut plugin = Plugin::at(env["RELAYFABRIC_SOCKET"].as_ref()).await.greet(hello("radio")).await;
    server.reload(&pod_manifests("", "new")).await;
    assert_eq!(plugin.read().await, Some(Frame::Shutdown));
    drop(plugin);
    run_of(&server, 3).await;
    assert_eq!(environment(&server)["RELAYFABRIC_PLUGIN_CONFIG"], r#"{"a":"new"}"#);

    let mut plugin = Plugin::at(env["RELAYFABRIC_SOCKET"].as_ref()).await.greet(hello("radio")).await;
    plugin.0.write_u32(u32::MAX).await.unwrap();
    run_of(&server, 4).await;

    server.crash_and_restart().await;
    let last = run_of(&server, 5).await;
    signal(supervisor.id().unwrap() as i32, Signal::TERM);
    assert!(supervisor.wait().await.unwrap().success());
    assert_eq!(fs::read_to_string(server.path("ends")).unwrap().lines().count(), 4);
    ended(&last).await;
    assert!(!server.path("launched").exists());
}

#[tokio::test]
async fn an_installed_plugin_run_adopts_orphans_and_reaps_them() {
    let mut server = pod("", "any");
    server.run().await;
    server.says("plugin-install bin").await;
    let script = "(sleep 120 & echo $! >> runs); sleep 120";
    let supervisor = plugin_run(&server, Command::new(server.path("bin/turnout")), script);
    let (orphan, parent) = (run_of(&server, 1).await[0], supervisor.id().unwrap() as i32);
    // As an init container does when it runs again.
    server.says("plugin-install bin").await;
    eventually("the adoption", async || stat(orphan).filter(|stat| stat.1 == parent)).await;
    signal(orphan, Signal::KILL);
    eventually("the reaping", async || stat(orphan).is_none().then_some(())).await;
    assert!(server.complains("plugin-install log/bin").await.contains("cannot install log/bin/turnout"));
}

#[tokio::test]
async fn the_config_is_handed_only_to_the_user_of_the_plugin_s_container() {
    let own = rustix::process::geteuid().as_raw();
    let mut server = pod(&format!("securityContext: {{runAsUser: {}}}", own + 1), "any");
    server.run().await;
    let _supervisor = plugin_run(&server, server.command(), SCRIPT);
    plugin_run_says(&server, &format!("is the plugin's peerUid {own}?")).await;
    assert!(server.metric(&refused("UNAUTHENTICATED")).await.is_some() && !server.path("runs").exists());
}

#[tokio::test]
async fn a_data_directory_too_long_for_a_socket_address_works() {
    let mut server = Server::new(&running(SCRIPT, ""));
    server.env.push(("TURNOUT_DATA_DIR".into(), "d".repeat(200)));
    server.run().await;
    run_of(&server, 1).await;
    Plugin::at(environment(&server)["RELAYFABRIC_SOCKET"].as_ref()).await.greet(hello("radio")).await;
}
