// Checks a file against its etag, with OpenSSL's hashes.
#include "text/hub/etag.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

#include "support/error.h"

namespace tinyfuse {

bool matches_etag(const Path& file, const std::string& etag) {
  const bool is_git = etag.size() == 40;
  const bool is_hex = etag.find_first_not_of("0123456789abcdef") == std::string::npos;
  if (!is_hex || (!is_git && etag.size() != 64)) return true;

  const MappedFile mapped(file);
  const std::span<const std::byte> bytes = mapped.bytes();
  const std::string prefix = is_git ? fmt::format("blob {}{}", bytes.size(), '\0') : "";
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  if (!state || EVP_DigestInit(state.get(), is_git ? EVP_sha1() : EVP_sha256()) != 1 ||
      EVP_DigestUpdate(state.get(), prefix.data(), prefix.size()) != 1 ||
      EVP_DigestUpdate(state.get(), bytes.data(), bytes.size()) != 1 ||
      EVP_DigestFinal(state.get(), digest.data(), nullptr) != 1) {
    fail("{}: OpenSSL cannot hash it", file.string());
  }
  return fmt::format("{:02x}", fmt::join(digest, "")).starts_with(etag);
}

}  // namespace tinyfuse
