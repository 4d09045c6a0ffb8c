//! The status page in headless Chromium, driven through WebDriver.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value as Json, json};

use super::{SCHEMA, Server, TOKEN, deliver, project};
use crate::support::{Process, Project, free_port, program, wait_for};

const MARKUP: &str = "<img src=x id=injected>";

struct Browser {
    driver: Server,
    session: String,
}

impl Browser {
    fn open(project: &Project, url: &str) -> Self {
        let port = free_port();
        let process =
            Process::start(Command::new(program("chromedriver")).arg(format!("--port={port}")));
        process.wait_for_port(port);
        let profile = format!("--user-data-dir={}", project.path("profile").display());
        let mut arguments: Vec<&str> = "--headless --disable-gpu --disable-quic --no-first-run \
            --disable-background-networking --disable-component-update --disable-sync --no-proxy-server"
            .split(' ')
            .chain([&*profile, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
            .collect();
        // Chromium does not start as root with its sandbox on.
        if project.folder().metadata().unwrap().uid() == 0 {
            arguments.push("--no-sandbox");
        }
        let driver = Server { process, address: format!("127.0.0.1:{port}") };
        let mut browser = Self { driver, session: String::new() };
        let options =
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": arguments}}}});
        browser.session = format!("/{}", browser.post("", options)["sessionId"].as_str().unwrap());
        browser.post("/url", json!({"url": url}));
        browser
    }

    fn post(&self, path: &str, body: Json) -> Json {
        let path = format!("/session{}{path}", self.session);
        let (status, reply) = self.driver.send("POST", &path, &[], body.to_string());
        assert_eq!(status, 200, "{reply}");
        serde_json::from_str::<Json>(&reply).unwrap()["value"].take()
    }

    fn script(&self, script: &str) -> Json {
        self.post("/execute/sync", json!({"script": script, "args": []}))
    }

    #[track_caller]
    fn wait_for_text(&self, selector: &str, text: &str) {
        let read = format!(
            "const node = document.querySelector('{selector}'); return node?.checkVisibility() && node.textContent"
        );
        wait_for(&format!("{text:?} in {selector}"), || {
            self.script(&read).as_str().is_some_and(|shown| shown.contains(text))
        });
    }

    fn click(&self, selector: &str, label: &str) {
        self.wait_for_text(&format!("{selector}:enabled"), label);
        self.script(&format!("document.querySelector('{selector}').click()"));
    }
}

#[test]
#[ignore = "needs Chromium and ChromeDriver"]
fn the_page_shows_rows_as_text_and_pauses_resumes_and_replays() {
    let project = project();
    let server = Server::serve(&project, &[]);
    server.create(&project, "shop");
    deliver(&project, "shop", 2, MARKUP);
    let page = Browser::open(&project, &format!("http://{}/", server.address));

    page.wait_for_text("#sign-in", "API token");
    assert!(!page.script("return document.body.textContent").to_string().contains("shop"));
    page.script(&format!("document.querySelector('#token').value = '{TOKEN}'"));
    page.click("#sign-in button", "Show the jobs");
    page.wait_for_text("#flow", "read2applied 1superseded 0retry 0severe 1skipped 0");
    page.wait_for_text("#letters", "value_too_long");
    page.click("button.show", "Show");
    page.wait_for_text("#examples", MARKUP);
    assert_eq!(page.script("return document.querySelector('#injected')"), Json::Null);

    page.click("#turn", "Pause");
    page.wait_for_text("#state", "paused");
    page.click("button.replay", "Replay");
    page.wait_for_text("#notice", "resume it first");
    project.write("schema.sql", SCHEMA.replace("(8)", "(MAX)"));
    deliver(&project, "shop", 3, "third");
    page.click("#turn", "Resume");
    page.wait_for_text("#flow", "applied 2");
    page.click("button.replay", "Replay");
    page.wait_for_text("#flow", "read3applied 3superseded 0retry 0severe 0");

    page.script("sessionStorage.clear()");
    page.wait_for_text("#sign-in", "API token");
    let link = project.run(&["job", "page", "--server", &server.address]).expect(0).stdout;
    page.post("/url", json!({"url": link.trim()}));
    let is_in = "return document.querySelector('#sign-in').hidden && location.hash === ''";
    wait_for("the link to sign in", || page.script(is_in) == true);

    let foreign = "return performance.getEntriesByType('resource').filter(({name}) => !name.startsWith(origin))";
    assert_eq!(page.script(foreign), json!([]));
}
