//! Headless Chromium, driven through WebDriver.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value as Json, json};

use super::Server;
use crate::support::{Process, Project, free_port, program, wait_for};

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    driver: Server,
    session: String,
}

impl Browser {
    pub fn open(project: &Project, url: &str) -> Self {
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
        browser.resize(1_100, 800);
        browser.go(url);
        browser
    }

    fn post(&self, path: &str, body: Json) -> Json {
        let path = format!("/session{}{path}", self.session);
        let (status, reply) = self.driver.send("POST", &path, &[], body.to_string());
        assert_eq!(status, 200, "{reply}");
        serde_json::from_str::<Json>(&reply).unwrap()["value"].take()
    }

    fn devtools(&self, command: &str, parameters: Json) -> Json {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    pub fn go(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    pub fn resize(&self, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", size);
    }

    /// `light` or `dark`.
    pub fn prefer(&self, scheme: &str) {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.devtools("Emulation.setEmulatedMedia", features);
    }

    pub fn script(&self, script: &str) -> Json {
        self.post("/execute/sync", json!({"script": script, "args": []}))
    }

    pub fn press(&self, key: &str) {
        let strokes = ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]}),
        );
    }

    /// What an element shows, if it is there and not hidden.
    pub fn text(&self, selector: &str) -> Option<String> {
        let read = format!(
            "const node = document.querySelector('{selector}'); return node?.checkVisibility() && node.textContent"
        );
        self.script(&read).as_str().map(str::to_owned)
    }

    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) {
        wait_for(&format!("{text:?} in {selector}"), || {
            self.text(selector).is_some_and(|shown| shown.contains(text))
        });
    }

    #[track_caller]
    pub fn click(&self, selector: &str, label: &str) {
        self.wait_for_text(&format!("{selector}:not([aria-disabled])"), label);
        self.script(&format!("document.querySelector('{selector}').click()"));
    }

    /// Whether all of an element is in the window, without scrolling.
    pub fn is_on_screen(&self, selector: &str) -> bool {
        self.script(&format!(
            "const box = document.querySelector('{selector}').getBoundingClientRect();
             return box.width > 0 && box.left >= 0 && box.top >= 0 && box.right <= innerWidth && box.bottom <= innerHeight"
        )) == true
    }

    /// Keeps a picture for people, if `SPANFERRY_SCREENSHOTS` names a folder.
    pub fn screenshot(&self, name: &str) {
        let Ok(folder) = std::env::var("SPANFERRY_SCREENSHOTS") else { return };
        let picture = self.devtools("Page.captureScreenshot", json!({}));
        let bytes = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
        std::fs::write(format!("{folder}/{name}.png"), bytes).unwrap();
    }
}
