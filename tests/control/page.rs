//! The status page, in a browser.

use serde_json::{Value as Json, json};

use super::browser::{Browser, ENTER, TAB};
use super::{SCHEMA, Server, TOKEN, deliver, event, pipeline, project};
use crate::support::{Project, wait_for};

const MARKUP: &str = "<img  src=x id=injected>";
/// The least contrast of any badge, for each tone that the page has.
const CONTRAST: &str = "
    const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((it) => it / 255)
        .map((it) => it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4)
        .reduce((sum, it, at) => sum + it * [0.2126, 0.7152, 0.0722][at], 0.05);
    return Math.min(...['good', 'notable', 'bad', 'idle', 'retry', 'severe', 'skipped'].map((tone) => {
        const badge = document.body.appendChild(document.createElement('span'));
        badge.className = `badge ${tone}`;
        const { color, backgroundColor } = getComputedStyle(badge);
        badge.remove();
        return Math.max(light(color) / light(backgroundColor), light(backgroundColor) / light(color));
    }))";

fn signed_in(project: &Project, server: &Server) -> Browser {
    let page = server.page(project);
    page.wait_for_text("#name", "shop");
    assert_eq!(page.script("return location.hash"), "#shop");
    page
}

#[test]
#[ignore = "needs Chromium and ChromeDriver"]
fn letters_are_read_replayed_and_discarded() {
    let project = project();
    let server = Server::serve(&project, &[]);
    server.create(&project, "shop");
    for (id, text) in [(2, MARKUP), (3, "far too long"), (4, "longer than that")] {
        deliver(&project, "shop", id, text);
        server.wait_until("shop", "/ledger/read", id);
    }
    let page = Browser::open(&project, &format!("http://{}/", server.address));
    page.wait_for_text("#sign-in", "API token");
    assert!(!page.script("return document.body.textContent").to_string().contains("shop"));
    for (token, told) in [("it’s", "curly quote"), ("wrong", "refused"), (TOKEN, "")] {
        page.script(&format!("document.querySelector('#token').value = '{token}'"));
        page.click("#sign-in button", "Show the jobs");
        page.wait_for_text("#notice", told);
    }
    page.wait_for_text("#ledger", "read4applied1superseded0retry0severe3skipped0");
    page.wait_for_text("#letters code", "truncate");
    assert!(!page.text("#job").unwrap().contains('`'));
    page.screenshot("job");

    page.click("button.show", "Show");
    page.wait_for_text("#letter", "Letter 1 of 3");
    page.wait_for_text("#summary", "TablenotesKeyid=2ColumntextCause");
    assert!(page.is_on_screen("#summary") && page.text("#letter").unwrap().contains(MARKUP));
    assert_eq!(page.script("return document.querySelector('#injected')"), Json::Null);
    page.screenshot("letter");
    page.click("#letter .next", "Next");
    page.wait_for_text("#summary", "id=3");
    page.click("#letter .discard", "Discard");
    page.wait_for_text("#letter", "Discarded 1 letter.");
    page.wait_for_text("#letter", "Letter 2 of 2");
    page.wait_for_text("#summary", "id=4");
    page.click("#close", "Close");
    page.click("#letters .replay", "Replay all");
    page.wait_for_text("#notice", "Replayed 2 letters: 2 came back");

    page.click("#turn", "Pause");
    page.wait_for_text("#state", "paused");
    page.click("#letters .replay", "Replay");
    page.wait_for_text("#notice", "resume it first");
    assert!(page.is_on_screen("#notice"));
    project.write("schema.sql", SCHEMA.replace("(8)", "(MAX)"));
    page.click("#turn", "Resume");
    page.wait_for_text("#state", "running");
    assert_eq!(page.text("#notice").unwrap(), "");
    page.click("button.show", "Show");
    page.click("#letter .replay", "Replay");
    page.wait_for_text("#letter", "Letter 1 of 1");
    page.click("#letter .replay", "Replay");
    page.wait_for_text("#notice", "Replayed 1 letter: none came back");
    page.wait_for_text("#ledger", "read4applied3superseded0retry0severe0skipped1");
    assert_eq!(page.text("#letter"), None);

    let foreign = "return performance.getEntriesByType('resource').filter(({name}) => !name.startsWith(origin))";
    assert_eq!(page.script(foreign), json!([]));
}

#[test]
#[ignore = "needs Chromium and ChromeDriver"]
fn polls_leave_the_reader_alone_and_silence_is_shown() {
    let project = project();
    let server = Server::serve(&project, &[]);
    ["shop", "toys"].into_iter().for_each(|name| server.create(&project, name));
    wait_for("some history", || {
        let samples = server.call("GET", "/shop/history", None).1["samples"].take();
        samples.as_array().unwrap().iter().any(|it| it["lag_seconds"].is_number())
    });
    let page = signed_in(&project, &server);
    wait_for("the history", || page.text("#lag polyline").is_some());
    page.wait_for_text("#stages [aria-current]", "following");

    let focus = || page.script("return document.activeElement.id");
    wait_for("the keyboard to reach Pause", || (page.press(TAB), focus() == "turn").1);
    page.script("getSelection().selectAllChildren(document.querySelector('#tables tbody th'))");
    deliver(&project, "shop", 2, "second");
    page.wait_for_text("#tables tbody", "notes22");
    assert_eq!([focus(), page.script("return String(getSelection())")], ["turn", "notes"]);
    page.press(ENTER);
    page.wait_for_text("#turn:not([aria-disabled])", "Resume");
    assert_eq!(focus(), "turn");
    page.wait_for_text("#next", "spanferry job resume shop");
    page.wait_for_text("#lag h3", "unknown");

    server.call("DELETE", "/shop", None);
    page.wait_for_text("#job", "No such job: shop");
    assert_eq!(page.text("#turn"), None);
    page.click("#jobs a", "toys");
    page.wait_for_text("#state", "running");
    server.process.signal("STOP");
    page.wait_for_text("#stale", "These figures are stale");
    assert_eq!(page.text("#state").unwrap(), "unknown");
    page.screenshot("stale");
    server.process.signal("CONT");
    page.wait_for_text("#state", "running");
    wait_for("the notice to go", || page.text("#stale").unwrap().is_empty());
}

#[test]
#[ignore = "needs Chromium and ChromeDriver"]
fn two_hundred_tables_fit_a_phone_and_a_finished_job_offers_nothing() {
    let project = project();
    let name = |number| format!("a_table_with_a_name_that_is_as_long_as_some_are_{number:03}");
    let names: Vec<_> = (0..200).map(name).collect();
    let events = names.iter().map(|name| event(name, 1, "a") + "\n");
    project
        .write("shop/all.jsonl", events.collect::<String>() + &event("notes", 2, "far too long"));
    let server = Server::serve(&project, &[]);
    let dropping = pipeline("shop") + "[mapping]\ndrop_tables = ['a_*']";
    assert_eq!(server.call("POST", "", Some(&dropping)).0, 201);
    let page = signed_in(&project, &server);
    page.wait_for_text("#ledger", "read201");
    page.resize(1_100, 1_000);
    assert!(page.is_on_screen("#ledger") && page.is_on_screen("#letters .replay"));
    for scheme in ["dark", "light"] {
        page.prefer(scheme);
        assert!(page.script(CONTRAST).as_f64().unwrap() >= 4.5, "{scheme}");
        page.screenshot(scheme);
    }

    page.resize(390, 800);
    assert!(page.is_on_screen("#turn"));
    let too_wide = "return [...document.querySelectorAll('main *')]
        .filter((it) => it.getBoundingClientRect().right > innerWidth).length";
    assert_eq!(page.script(too_wide), 0);
    page.screenshot("phone");
    page.script("document.querySelector('#letters').scrollIntoView()");
    page.screenshot("phone-letters");
    page.click("button.show", "Show");
    page.wait_for_text("#summary", "id=2");
    assert!(page.is_on_screen("#summary") && page.is_on_screen("#letter .discard"));
    page.screenshot("phone-letter");
    page.click("#close", "Close");

    server.call("POST", "/shop/pause", None);
    project.write("shop.toml", dropping);
    project.run(&["cleanup", "shop.toml", "--yes"]).expect(0);
    page.wait_for_text("#state", "finished");
    assert_eq!(page.text("#turn"), None);
}
