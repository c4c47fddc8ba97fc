// Makes single HTTP requests. The caller follows redirects, and decides where a token may go.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "support/io/files.h"

namespace tinyfuse {

struct HttpReply {
  long status = 0;
  std::map<std::string, std::string> headers;  // By lower-case name.
  std::string redirect;                        // An absolute URL, or empty.
  std::string failure;                         // Why the exchange broke off, or empty.
  std::chrono::seconds retry_after{0};         // As the header of that name asks.

  // Empty if there is none.
  std::string header(const std::string& name) const;
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;  // Each as "Name: value".
  Path certificates;                 // Empty for the system's.

  // Takes the body of a successful reply, piece by piece. Without it, the request is a HEAD.
  std::function<void(const HttpReply& so_far, std::string_view bytes)> receive;
};

HttpReply send_request(const HttpRequest& request);

// "https://host:443", with the port always given. Fails on anything but an HTTP or HTTPS URL.
std::string origin_of(const std::string& url);

// Percent-encodes all but unreserved characters and those in `keep`.
std::string url_escape(std::string_view text, std::string_view keep = "");

}  // namespace tinyfuse
