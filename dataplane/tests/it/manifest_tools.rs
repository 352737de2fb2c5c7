//! The commands that need no running switch.

use std::fs;

use serde_json::json;

use crate::{
    admin::text,
    support::{Server, key_of, manifest, orders, switch_secret, token_of},
};

#[tokio::test]
async fn check_shows_what_it_understood_and_no_key() {
    let files = Server::new(&(orders() + &switch_secret("shop")));
    let verdict = files.reports("check -f manifests.yaml").await;
    assert_eq!(verdict["switches"][0]["routes"]["orders"]["destinations"], json!(["app:billing"]));
    assert!(verdict["warnings"][0].as_str().unwrap().contains("app:billing"));
    assert!(!verdict.to_string().contains(&key_of("shop")));
    assert!(files.says("check -f .").await.contains("1 Route, 0 Policies, 1 SwitchSecret"));

    let development = Server::new(&orders()).reports("check -f .").await;
    assert_eq!(development["warnings"], json!([]));
    assert!(development["notes"][0].as_str().unwrap().contains("development mode"));
}

#[tokio::test]
async fn check_names_every_mistake_and_fails() {
    let route = |name, spec| manifest("Route", name, &format!("sources: ['app:a'], {spec}"));
    for (manifests, causes) in [
        (
            route("a", "destinatons: []") + &route("b", "destinations: ['b']"),
            ["manifests.yaml:5", "manifests.yaml:10"],
        ),
        (route("a", "destinations: ['mqtt:b']") + &route("b", "destinations: []"), ["Route a", "Route b"]),
        ("# nothing\n".to_owned(), ["hold no Switch", "Route"]),
    ] {
        let files = Server::new(&manifests);
        let complaint = files.complains("check -f manifests.yaml").await;
        assert!(causes.iter().all(|cause| complaint.contains(cause)), "{complaint}");
        assert!(
            text(files.attempt("check -f manifests.yaml --json").await.stdout).contains("\"valid\": false")
        );
    }
    assert!(Server::new("").complains("check -f gone.yaml").await.contains("cannot read gone.yaml"));
}

#[tokio::test]
async fn explain_works_from_files() {
    let files = Server::new(
        &(orders() + &manifest("Policy", "small", "rules: {maxPayload: 1Ki, attachments: reject}")),
    );
    let explain = async |flags| files.says(&format!("explain -f manifests.yaml --from {flags}")).await;
    assert!(explain("app:shop --size 1Ki").await.contains("small     sent"));
    assert!(explain("app:shop --size 1025").await.contains("PAYLOAD_TOO_LARGE"));
    assert!(explain("app:shop --attachment image/png=2Ki").await.contains("attachments removed: 1"));
    assert!(explain("app:other").await.contains("NO_ROUTE"));
    assert!(files.complains("explain --from app:shop").await.contains("-f PATH"));
}

#[tokio::test]
async fn an_import_passes_check_and_says_twice_what_it_left_out() {
    let files = Server::new("");
    let config = "node: {name: gateway, data_dir: /data}\nplugins: {radio: {enabled: true}}\n\"odd\\nkind: x\": 1\n\
                  routes: [{name: chat, sources: ['radio:a'], destinations: ['radio:b']}]\n";
    fs::write(files.path("relayfabric.yaml"), config).unwrap();
    let imported = files.attempt("import relayfabric.yaml").await;
    let (manifests, notes) = (text(imported.stdout), text(imported.stderr));
    assert!(notes.contains("relayfabric.yaml:1: node.data_dir"), "{notes}");
    assert!(notes.lines().all(|note| manifests.contains(&note.replacen("note:", "# -", 1))));
    fs::write(files.path("manifests.yaml"), manifests).unwrap();
    let verdict = files.reports("check -f manifests.yaml").await;
    assert_eq!(verdict["switches"][0]["routes"]["chat"]["sources"], json!(["radio:a"]));
    assert!(files.complains("import manifests.yaml").await.contains("manifests.yaml"));
}

#[tokio::test]
async fn token_is_that_of_the_first_key() {
    let files = Server::new("");
    fs::write(files.path("keys"), format!("# new\r\n{}\r\n{}\r\n", key_of("new"), key_of("old"))).unwrap();
    assert_eq!(files.says("token keys").await, token_of("new") + "\n");
    assert!(files.complains("token manifests.yaml").await.contains("there is no key"));
}

/// Generating them also runs clap's checks over every command's flags.
#[tokio::test]
async fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(Server::new("").says(&format!("completions {shell}")).await.contains("older-than"));
    }
}
