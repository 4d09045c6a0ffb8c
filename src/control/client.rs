//! Calls a server's API.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value as Json, json};

use super::error::ControlError;
use super::token::{self, TOKEN_VARIABLE};

pub struct Client {
    jobs: url::Url,
    token: Option<String>,
}

impl Client {
    /// `server` is a URL, or `HOST:PORT` for plain HTTP.
    pub fn new(server: &str) -> Result<Self, ControlError> {
        let scheme = if server.contains("://") { "" } else { "http://" };
        let jobs = format!("{scheme}{}/api/v1/jobs", server.trim_end_matches('/')).parse();
        let wrong = |error| {
            ControlError::Usage(format!("--server {server}: {error}; give HOST:PORT or a URL"))
        };
        let mut jobs: url::Url = jobs.map_err(wrong)?;
        let token = token::given().or_else(|| {
            let (address, token) = made_token(&jobs)?;
            // `localhost` has two addresses, and the other may be someone else's.
            jobs.set_ip_host(address).ok().map(|()| token)
        });
        Ok(Self { jobs, token })
    }

    /// A link to the status page that signs in. A browser sends no fragment to the server.
    pub fn page(&self) -> Result<String, ControlError> {
        let token = self.token.as_deref().ok_or_else(|| {
            ControlError::Usage(format!(
                "no token is known for {}; start `spanferry serve`, mend --server, or set \
                 {TOKEN_VARIABLE}",
                self.jobs.authority()
            ))
        })?;
        let token =
            percent_encoding::utf8_percent_encode(token, percent_encoding::NON_ALPHANUMERIC);
        Ok(format!("{}#token={token}", self.jobs.as_str().trim_end_matches("api/v1/jobs")))
    }

    /// `path` goes on from `/jobs`.
    pub async fn call(
        &self,
        method: Method,
        path: &[&str],
        pipeline: Option<&str>,
    ) -> Result<Json, ControlError> {
        let mut url = self.jobs.clone();
        let _ = url.path_segments_mut().map(|mut segments| _ = segments.extend(path));
        let unreachable = |error: reqwest::Error| {
            let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |&error| {
                error.source()
            });
            let (server, cause) = (self.jobs.authority(), cause.last().unwrap_or(&error));
            ControlError::Failed(format!(
                "cannot call {server}: {cause}; start `spanferry serve`, or mend --server"
            ))
        };
        let mut http = reqwest::Client::builder().connect_timeout(Duration::from_secs(10));
        if url.scheme() == "http" {
            // A proxy would see the token.
            http = http.no_proxy().tls_certs_only([]);
        }
        let mut request = http.build().map_err(unreachable)?.request(method, url);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if let Some(pipeline) = pipeline {
            request = request.json(&json!({"pipeline": pipeline}));
        }
        let reply = request.send().await.map_err(unreachable)?;
        let status = reply.status();
        match reply.json::<Json>().await {
            Ok(body) if status.is_success() => Ok(body),
            Ok(body) if status.is_client_error() => Err(ControlError::Usage(explain(&body))),
            Ok(body) => Err(ControlError::Failed(explain(&body))),
            Err(_) => Err(ControlError::Failed(format!(
                "{} answered {status} without JSON; mend --server",
                self.jobs
            ))),
        }
    }
}

/// The token of this user's own server at that URL, and its address.
fn made_token(url: &url::Url) -> Option<(IpAddr, String)> {
    let addresses: Vec<IpAddr> = match url.host()? {
        url::Host::Ipv4(address) => vec![address.into()],
        url::Host::Ipv6(address) => vec![address.into()],
        url::Host::Domain("localhost") => {
            vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
        }
        url::Host::Domain(_) => return None,
    };
    let port = url.port_or_known_default()?;
    let made = |address| Some((address, token::made_for(SocketAddr::new(address, port))?));
    addresses.into_iter().find_map(made)
}

fn explain(body: &Json) -> String {
    let text = |json: &Json| json.as_str().unwrap_or_default().to_owned();
    let findings = body["findings"].as_array().into_iter().flatten().map(|finding| {
        let [place, cause, remedy] = ["place", "cause", "remedy"].map(|key| text(&finding[key]));
        format!("\n{place}: {cause}\n  {remedy}")
    });
    text(&body["error"]) + &findings.collect::<String>()
}
