//! `keys list` and `keys show`.

use onceward::Policy;

use crate::site::{Ran, Site, TimedOut, keys_in, lose, lose_calls, piped};
use crate::support::{RUNTIME, Script};

on_every_store!(
    a_listing_tells_the_states_apart,
    pages_give_every_key_once,
    an_empty_listing_names_the_namespace,
    callers_text_cannot_steer_a_terminal,
);

fn a_listing_tells_the_states_apart(site: Site) {
    let proxy = site.launch().start();
    proxy.post("done").send().fresh(201);
    lose(proxy.post("lost").method("PUT").path("/orders/7?token=in-the-query"));
    let _running = proxy.post("running").script(Script::new().held()).start();
    site.world.upstream.wait_for_runs(3);

    assert_eq!(site.keys(&[]), ["done", "lost", "running"]);
    for (state, key) in [("unknown", "lost"), ("DONE", "done"), ("running", "running")] {
        assert_eq!(site.keys(&["--state", state]), [key]);
    }
    let table = site.run(&["keys", "list", "--state", "unknown"]).exits(0).out;
    let rows = Vec::from_iter(table.lines().map(|line| Vec::from_iter(line.split_whitespace())));
    let record = site.record("lost");
    let claimed = record["claimed_at"].as_str().unwrap();
    assert_eq!(rows[1..], [["lost", "unknown", "1", claimed, "http", "PUT", "/orders/7"]]);

    let shown = site.run(&["keys", "show", "lost"]).exits(0).says("PUT /orders/7\n").says("unknown since");
    shown.says(record["id"].as_str().unwrap()).says(record["expires_at"].as_str().unwrap());
    site.run(&["keys", "show", "Lost"]).exits(3).says("no record of the key Lost").says(&site.namespace);
}

fn pages_give_every_key_once(site: Site) {
    let all = Vec::from_iter((0..1100).map(|number| format!("key-{number:04}")));
    lose_calls(&site.engine(), Policy::new(), &all);

    let (mut paged, mut pages) = (Vec::new(), 1);
    let mut page = site.json(&["keys", "list", "--limit", "300"]);
    while let Some(cursor) = page["next"].as_str() {
        paged.extend(keys_in(&page["keys"]));
        (page, pages) = (site.json(&["keys", "list", "--limit", "300", "--cursor", cursor]), pages + 1);
    }
    paged.extend(keys_in(&page["keys"]));
    paged.sort();
    // Redis may repeat a key while other tests grow its table.
    paged.dedup();
    assert!(paged == all && pages > 1, "{} keys in {pages} pages", paged.len());

    let mut at_once = site.keys(&["--all", "--state", "unknown"]);
    at_once.dedup();
    assert_eq!(at_once, all);
    let table = site.run(&["keys", "list", "--all"]).exits(0).out;
    assert_eq!(table.matches("CLAIMED").count(), 1);
    site.run(&["keys", "list"]).exits(0).says("--cursor ");
}

fn an_empty_listing_names_the_namespace(site: Site) {
    lose_calls(&site.engine(), Policy::new(), ["ours"]);
    let listing = site.run(&["keys", "list", "--namespace", "theirs"]).exits(0);
    listing.says(r#"No keys in the namespace "theirs" of "#);
    let id = site.record("ours")["id"].as_str().unwrap().to_owned();
    site.run(&["keys", "release", "--id", &id, "--namespace", "theirs"]).exits(3);
    site.run(&["keys", "list", "--state", "done"]).exits(0).says("No done keys").says(&site.namespace);
}

fn callers_text_cannot_steer_a_terminal(site: Site) {
    let nasty = "a\u{1b}[2J\r\n\u{7}\u{9b}\u{202e}\u{2066}\u{2028}\u{e0041}z";
    let escaped = r#""a\u001b[2J\r\n\u0007\u009b\u202e\u2066\u2028\udb40\udc41z""#;
    let engine = site.engine();
    let operation = engine.operation(nasty, Policy::new()).unwrap();
    let call = operation
        .call(nasty)
        .run(async |attempt| attempt.step(nasty, async |_| Err::<(), _>(TimedOut)).await);
    RUNTIME.block_on(call).unwrap_err();
    let inbox = engine.inbox(nasty, Policy::new()).unwrap();
    assert!(
        RUNTIME
            .block_on(inbox.handle_at_least_once("zahlung-für-你", async |_| Ok::<_, ()>(())))
            .should_ack()
    );

    let runs = [
        site.run(&["keys", "list"]).exits(0).says("zahlung-für-你"),
        site.run(&["keys", "list", "--json"]).exits(0),
        site.run(&["keys", "show", nasty]).exits(0),
        site.run(&["keys", "show", escaped, "--json"]).exits(0),
        site.run(&["keys", "show", nasty, "--scope", "nobody"]).exits(3),
        site.run(&["keys", "resolve", nasty, "--status", "200"]).exits(4),
        site.run(&["keys", "release", "--since", "1h"]).exits(4),
        site.run(&["keys", "resolve", nasty, "--step", nasty, "--result", "null"]).exits(0),
        site.run(&["keys", "forget", escaped]).exits(0),
    ];
    assert_eq!(runs[0].out.lines().count(), 3);
    assert_eq!(runs[3].json()["keys"][0]["open_steps"][0], nasty);
    for ran in runs {
        let text = format!("{}{}", ran.out, ran.err).replace("für-你", "");
        assert!(text.chars().all(|character| matches!(character, ' '..='~' | '\n')), "{text:?}");
        ran.says(escaped);
    }
}

#[test]
fn a_key_is_found_in_its_header_form_too() {
    let site = Site::sqlite();
    let proxy = site.launch().start();
    let quoted = r#""pay \"7\" \\ x""#;
    lose(proxy.post(quoted));
    assert_eq!(site.record(quoted), site.record(r#"pay "7" \ x"#));

    lose_calls(&site.engine(), Policy::new(), ["k", r#""k""#, "-dash"]);
    site.run(&["keys", "release", r#""k""#]).exits(5).says("2 records");
    site.run(&["keys", "release", "k"]).exits(0);
    site.run(&["keys", "release", "--", "-dash"]).exits(0);
    assert_eq!(site.keys(&["--operation", "charge"]), [r#""k""#]);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let site = Site::sqlite();
    lose_calls(&site.engine(), Policy::new(), ["k"]);
    let commands: [&[&str]; 5] = [
        &["keys", "list", "--all"],
        &["keys", "list", "--json"],
        &["keys", "show", "k"],
        &["migrate", "--print"],
        &["completions", "bash"],
    ];
    for arguments in commands {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ran = Ran::from(piped(&mut site.command(arguments)).stdout(writer).output().unwrap());
        assert_eq!(ran.exits(0).err, "");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_written_is_a_failure() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let output = Site::sqlite().command(&["migrate", "--print"]).stdout(full).output().unwrap();
    Ran::from(output).exits(1).says("can't write the output");
}

#[test]
fn a_bad_flag_is_wrong_usage_and_names_the_remedy() {
    let site = Site::sqlite();
    site.run(&["migrate"]).exits(0);
    for (flags, remedy) in [
        (&["--state", "held"][..], "running, unknown, done, failed"),
        (&["--limit", "0"], "1..=100000"),
        (&["--cursor", "next"], "the page before"),
        (&["--route", "/pay/:id"], "/payments/{id}"),
        (&["--route", "/pay?x=1"], "no query"),
        (&["--since", "2030-01-31 14:00"], "with its zone"),
        (&["--since", "1h", "--until", "2h"], "is not before --until"),
    ] {
        site.run(&[&["keys", "list"], flags].concat()).exits(2).says(remedy);
    }
    site.run(&["keys", "show", "--id", "d74137"]).exits(2).says("64 hex digits");
    site.run(&["keys", "show"]).exits(2).says("KEY");
}
